"""Decides whether a PrimFunc is a norm, by what it computes."""

from collections.abc import Iterable

from tvm import tirx

from .. import compat
from ..compat import Buffer, Op
from ..ir.aliasing import pairs_in
from ..ir.graph import Reduction, Value, ancestry, is_call, is_operation, reductions_in
from ..ir.norm import KIND_ATTRIBUTE, UNALIASED_ATTRIBUTE, Norm, Part
from ..ir.refusal import Cause, Declined, Refusal
from ..ir.values import ROOTS, is_square
from .placement import place_outputs
from .producers import NO_ROOT
from .program import Program
from .variance import with_stable_variances

_STORED_TYPES = {
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e8m0fnu",
    "bool",
}
_STORED_TYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_SUMMED_TYPES = {"float16", "bfloat16", "float32", "float64"}


def match(func: tirx.PrimFunc) -> Norm | Refusal:
    """Return the norm that `func` computes, or why it is none."""
    try:
        return _match(func)
    except Declined as declined:
        return declined.refusal
    except RecursionError:
        return Refusal("its expressions are nested too deeply", Cause.TOO_LARGE)


def _match(func: tirx.PrimFunc) -> Norm:
    program = Program(func)
    for buffer in program.params:
        _check_addressable(buffer)
    parts = tuple(with_stable_variances(part, program.sizes) for part in place_outputs(program))
    for part in parts:
        _check_types(part)
    _check_in_place_use(parts, may_alias=UNALIASED_ATTRIBUTE not in func.attrs)
    if KIND_ATTRIBUTE in func.attrs:
        return Norm(str(func.attrs[KIND_ATTRIBUTE]), parts)
    statistics = [
        total for part in parts if not _is_beside(part, parts) for total in _statistics(part)
    ]
    if not statistics:
        raise Declined(Cause.NOT_A_NORM, NO_ROOT)
    if not any(map(_is_scaled, parts)):
        reason = "it computes a row's statistic but does not scale the row by it"
        raise Declined(Cause.NOT_A_NORM, reason)
    is_rms = all(is_square(total.term) for total in statistics)
    return Norm("rms_norm" if is_rms else "layer_norm", parts)


def _check_types(part: Part) -> None:
    for value in part.values:
        if isinstance(value, Reduction) and value.dtype not in _SUMMED_TYPES:
            reason = f"it reduces in {value.dtype}; convert to float32 before that"
            raise Declined(Cause.UNSUPPORTED, reason)
        if value.dtype not in _STORED_TYPES or _computes_in_e8m0(value):
            raise Declined(Cause.UNSUPPORTED, f"the type {value.dtype} is not supported")


def _computes_in_e8m0(value: Value) -> bool:
    """Return whether it does more with that type than to view bits as it, which TVM gets wrong."""
    has_e8m0 = any(each.dtype == "float8_e8m0fnu" for each in (value, *value.args))
    return has_e8m0 and not is_call(value, compat.BIT_CAST)


def _check_in_place_use(parts: tuple[Part, ...], may_alias: bool) -> None:
    """Decline an update in place that cannot be made here, or that stock TVM could be asked for."""
    looked_up = {o.access.buffer for part in parts for o in part.outputs if o.access.offset.lookups}
    for pair in pairs_in(parts):
        # Two rows that are looked up may be one, which would then have to be updated twice.
        if pair.source.same_as(pair.result) and (not pair.is_safe or pair.result in looked_up):
            reason = f"`{pair.result.name}` is updated in place, and other threads may read it too"
            raise Declined(Cause.UNPROVEN, reason)
        if may_alias and pair.is_direct and not pair.is_safe:
            raise Declined(
                Cause.UNPROVEN,
                f"`{pair.result.name}` could not be written over `{pair.source.name}`, as other "
                "threads read that too",
            )


def _sums_in(values: list[Value]) -> set[Reduction]:
    return {total for total in reductions_in(values) if total.is_sum}


def _roots(part: Part) -> list[Value]:
    """Return the square roots of sums of squares."""
    squares = {total for total in _sums_in(part.values) if is_square(total.term)}
    return [value for value in _descendants(part.values, squares) if is_call(value, *ROOTS)]


def _is_beside(part: Part, parts: tuple[Part, ...]) -> bool:
    """Return whether it only gives a value for each row, such as the mean, beside the norm."""
    return part is not parts[0] and not any(output.per_column for output in part.outputs)


def _statistics(part: Part) -> set[Reduction]:
    """Return the sums under its roots. Decline if there are others, as a norm has none."""
    statistics = _sums_in(ancestry(_roots(part)))
    sums = _sums_in(part.values)
    if sums and not statistics:
        if any(is_call(value, *ROOTS) for value in _descendants(part.values, sums)):
            raise Declined(Cause.NO_SQUARE, "what it sums is not squared in this function")
        raise Declined(Cause.NOT_A_NORM, NO_ROOT)
    if sums != statistics:
        raise Declined(Cause.NOT_A_NORM, "it has a further sum that is no part of the norm")
    return statistics


def _is_scaled(part: Part) -> bool:
    """Return whether the row is multiplied or divided by something that comes from a root."""
    factors = _descendants(part.values, _roots(part))
    return any(
        is_operation(value, Op.MUL, Op.DIV)
        and (value.per_column or part.column is None)
        and any(arg in factors and not arg.per_column for arg in value.args)
        for value in part.values
    )


def _descendants(values: list[Value], sources: Iterable[Value]) -> set[Value]:
    """Return `sources` and all that is computed from them. `values` has operands first."""
    found = set(sources)
    for value in values:
        if not found.isdisjoint(value.args):
            found.add(value)
    return found


def _check_addressable(buffer: Buffer) -> None:
    if buffer.layout is not None and not buffer.strides and not buffer.layout.is_trivial():
        raise Declined(Cause.UNSUPPORTED, f"`{buffer.name}` has a tiled layout")
    if buffer.scope() != "global":
        raise Declined(
            Cause.UNSUPPORTED, f"`{buffer.name}` is in {buffer.scope()} memory, not global"
        )
