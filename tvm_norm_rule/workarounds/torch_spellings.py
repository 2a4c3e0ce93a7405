"""Other spellings, in PyTorch, of the calls for which TVM's converter gives wrong values.

These are the faults that show neither in the result's shape and type, nor as an ignored argument.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..frontend.limits import Mistranslated
from ..frontend.torch_norms import arguments_of, uses_later_outputs

aten = torch.ops.aten
Spelling = Callable[..., Any]
# Below this magnitude a series is summed, as the closed form would cancel.
_SMALL = 0.25
# How many terms of the series are above the type's precision there.
_TERMS = {torch.float32: 7, torch.float64: 14}
# Two modes of `grid_sampler_2d`, and one of its paddings.
_NEAREST, _BICUBIC, _REFLECTION = 1, 2, 2

# They have a decomposition, which TVM's importer would not use without `run_ep_decomposition`.
# Only for these is its own converter known to be right.
_RIGHT_WHOLE = {
    *("linear", "matmul", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d"),
    *("layer_norm", "group_norm", "rms_norm", "scaled_dot_product_attention"),
    *("silu", "softmax", "log_softmax", "tril", "triu"),
    *("max_pool2d", "adaptive_avg_pool2d", "upsample_nearest2d", "upsample_bilinear2d"),
    *("reshape", "flatten", "unflatten", "transpose", "split", "stack", "unbind", "roll"),
    *("contiguous", "detach", "sym_size", "item", "index_copy", "select_scatter"),
    *(f"{name}_pad{rank}d" for name in ("reflection", "replication") for rank in (1, 2, 3)),
}
_LINSPACES = [
    f"linspace.{ends}" for ends in ("default", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")
]
# PyTorch's decompositions end in these, where TVM knows only ATen's.
_PRIMITIVES = {
    torch.ops.prims.add.default: torch.add,
    torch.ops.prims.sub.default: torch.sub,
    torch.ops.prims.mul.default: torch.mul,
    torch.ops.prims.convert_element_type.default: lambda x, dtype: x.to(dtype),
}


def decompositions() -> dict[Any, Spelling]:
    """Return the table with which a spelling is traced."""
    return dict(torch._decomp.core_aten_decompositions()) | _PRIMITIVES


def decomposition_of(operator: Any) -> Spelling | None:
    """Return PyTorch's own spelling of an operator in others, if it has one."""
    if not isinstance(operator, torch._ops.OpOverload):
        return None
    if operator in torch._decomp.decomposition_table:
        return torch._decomp.decomposition_table[operator]
    return operator.decompose if operator._can_decompose() else None


def is_composite(operator: Any, table: dict[Any, Spelling]) -> bool:
    """Return whether `run_decompositions` spells it out by default."""
    if not isinstance(operator, torch._ops.OpOverload):
        return False
    return operator in table or operator._can_decompose()


def spelling_for(node: Any, has_converter: bool, table: dict[Any, Spelling]) -> Spelling | None:
    """Return what to import in the node's place, or None if its converter is right."""
    name = node.target.__name__
    if not isinstance(node.target, torch._ops.OpOverload):
        return None
    args = torch.fx.node.map_arg(arguments_of(node), lambda each: each.meta.get("val"))
    _check_not_random(node.target, args)
    if name in _OWN and _OWN[name][1](args):
        return _OWN[name][0]
    is_kept = has_converter and name.partition(".")[0] in _RIGHT_WHOLE
    if not is_kept and is_composite(node.target, table):
        return node.target  # tracing decomposes it
    if name in _WRONG_IF and _WRONG_IF[name][1](args, node):
        if spelling := decomposition_of(node.target):
            return spelling
        raise Mistranslated(f"Its converter {_WRONG_IF[name][0]}.")
    return None


def wrongly_decomposed(program: Any) -> set[Any]:
    """Return the program's operators whose decomposition gives other values than they do."""
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    spaces = (node for node in calls if getattr(node.target, "__name__", "") in _LINSPACES)
    return {node.target for node in spaces if _gives_integers(node.kwargs)}


def _gives_integers(args: dict[str, Any]) -> bool:
    return args.get("dtype") is not None and not args["dtype"].is_floating_point


def _check_not_random(operator: Any, args: dict[str, Any]) -> None:
    """Refuse what TVM would replace by zeros, by its input or by one fixed draw."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return
    is_off = args.get("train", args.get("training")) is False
    chance = args.get("dropout_p", args.get("dropout", args.get("p") if "train" in args else None))
    if not is_off and chance != 0:
        raise Mistranslated("It draws random numbers. If it is a dropout, call the model's eval().")


def _in_float(spelling: Callable[[Tensor], Tensor]) -> Spelling:
    """Have it compute in float32 at least, and round once."""

    def wide(x: Tensor) -> Tensor:
        dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
        return spelling(x.to(torch.promote_types(dtype, torch.float32))).to(dtype)

    return wide


def _series(x: Tensor, coefficient: Callable[[int], float]) -> Tensor:
    """Return the sum of coefficient(k) * x ** k, by Horner's rule."""
    total: Any = coefficient(_TERMS[x.dtype] - 1)
    for k in reversed(range(_TERMS[x.dtype] - 1)):
        total = x * total + coefficient(k)
    return total


def _expm1(x: Tensor) -> Tensor:
    small = x * _series(x, lambda k: 1 / math.factorial(k + 1))
    return torch.where(x.abs() < _SMALL, small, x.exp() - 1)


def _log1p(x: Tensor) -> Tensor:
    z = x / (x + 2)  # log1p(x) is 2 * atanh(z)
    small = z * _series(z * z, lambda k: 2 / (2 * k + 1))
    return torch.where(x.abs() < _SMALL, small, (x + 1).log())


def _has_other_sign(rest: Tensor, divisor: Any) -> Tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _remainder(x: Tensor, divisor: Any) -> Tensor:
    """Use the exact `fmod`. TVM's x - floor(x / y) * y rounds the quotient."""
    rest = torch.fmod(x, divisor)
    return torch.where(_has_other_sign(rest, divisor), rest + divisor, rest)


def _rounded_quotient(x: Tensor, divisor: Any, *, rounding_mode: str) -> Tensor:
    """Give 9 for 1 // 0.1, as Python does. TVM's floor(x / y) gives 10."""
    dtype = torch.result_type(x, divisor)
    x = x.to(torch.promote_types(dtype, torch.float32))
    rest = torch.fmod(x, divisor)
    whole = ((x - rest) / divisor).round() - _has_other_sign(rest, divisor).to(x.dtype)
    if isinstance(divisor, Tensor):
        whole = torch.where(divisor == 0, x / divisor, whole)
    return whole.to(dtype)


def _any(x: Tensor, *args: Any, **options: Any) -> Tensor:
    found = (x != 0).any(*args, **options)
    return found.to(x.dtype) if x.dtype == torch.uint8 else found


def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    """Round each position to 16 bits, as PyTorch does on the CPU but not in its decomposition."""
    if mode == _BICUBIC or (mode, padding) == (_NEAREST, _REFLECTION):
        raise Mistranslated("In this mode PyTorch has 16-bit roundings of its own, so use float32.")
    shift = 0 if align_corners else 0.5
    rounded = []
    for coordinate, size in zip(grid.unbind(-1), (x.shape[3], x.shape[2])):
        span = torch.sym_max(size - 1, 1) if align_corners else size
        position = (coordinate + 1) / 2 * span - shift
        position = position.round() if mode == _NEAREST else position
        rounded.append((position.float() + shift) * 2 / span - 1)
    sample = torch._decomp.decomposition_table[aten.grid_sampler_2d.default]
    return sample(x.float(), torch.stack(rounded, -1), mode, padding, align_corners).to(x.dtype)


def _whole_linspace(start: Any, end: Any, steps: int, *, dtype: torch.dtype, **_: Any) -> Tensor:
    """Cut both ends to whole numbers first, as PyTorch does but not in its decomposition."""
    first, last = (
        each.to(dtype).double() if isinstance(each, Tensor) else float(int(each))
        for each in (start, end)
    )
    step = (last - first) / max(steps - 1, 1)
    at = torch.arange(steps, dtype=torch.float64)
    is_from_start = at < max(steps // 2, 1)
    return torch.where(is_from_start, first + step * at, last - step * (steps - 1 - at)).to(dtype)


def _is_float(*operands: Any) -> bool:
    return bool(torch.result_type(*operands).is_floating_point)


# Each with the test of its arguments by which it is used.
_OWN: dict[str, tuple[Spelling, Callable[[dict[str, Any]], bool]]] = {
    "expm1.default": (_in_float(_expm1), lambda _: True),
    "log1p.default": (_in_float(_log1p), lambda _: True),
    **dict.fromkeys(
        ("remainder.Tensor", "remainder.Scalar"),
        (_remainder, lambda args: _is_float(args["self"], args["other"])),
    ),
    "grid_sampler_2d.default": (
        _grid_sample,
        lambda args: args["input"].itemsize == 2 and args["input"].is_cpu,
    ),
    "div.Tensor_mode": (
        _rounded_quotient,
        lambda args: args["rounding_mode"] == "floor" and _is_float(args["self"], args["other"]),
    ),
    **dict.fromkeys(_LINSPACES, (_whole_linspace, _gives_integers)),
    **dict.fromkeys(("any.dim", "any.dims"), (_any, lambda args: args["self"].dtype != torch.bool)),
}


def _factors(args: dict[str, Any], node: Any) -> list[Any]:
    """Return by how much a resize enlarges each axis, or 0 where a size is dynamic."""
    pairs = zip(node.args[0].meta["val"].shape[2:], node.meta["val"].shape[2:])
    return [new / old if isinstance(old * new, int) else 0 for old, new in pairs]


def _has_own_scale(args: dict[str, Any], node: Any) -> bool:
    """Return whether it places pixels by a scale that is not the ratio of the sizes."""
    scales = args.get("scale_factors") or [args.get("scales_h"), args.get("scales_w")]
    return any(scale not in (None, factor) for scale, factor in zip(scales, _factors(args, node)))


def _is_not_repetition(args: dict[str, Any], node: Any) -> bool:
    is_whole = all(factor >= 1 and factor % 1 == 0 for factor in _factors(args, node))
    return not is_whole or _has_own_scale(args, node)


def _is_not_reshape(args: dict[str, Any], node: Any) -> bool:
    before, after = args["self"], node.meta["val"]
    is_dense = before.is_contiguous() and after.is_contiguous()
    return not (is_dense and before.storage_offset() == after.storage_offset())


def _always(*_: Any) -> bool:
    return True


def _gives_places(_: Any, node: Any) -> bool:
    return uses_later_outputs(node)


# Each with what its converter does wrong, and when. PyTorch's decomposition takes its place.
_WRONG_IF: dict[str, tuple[str, Callable[[dict[str, Any], Any], bool]]] = {
    "elu.default": ("cancels near 0", _always),
    "grid_sampler_2d.default": ("takes the grid in another layout", _always),
    "_native_batch_norm_legit_functional.default": ("gives other statistics", _always),
    "max_pool2d_with_indices.default": ("gives zeros for the indices", _gives_places),
    "max_pool3d_with_indices.default": ("gives zeros for the indices", _gives_places),
    "native_dropout.default": ("gives no mask", _gives_places),
    "as_strided.default": ("takes it for a reshape", _is_not_reshape),
    "roll.default": ("needs the axes", lambda args, _: not args["dims"]),
    "upsample_nearest2d.vec": ("picks other pixels", _is_not_repetition),
    "upsample_bilinear2d.vec": ("ignores the scale", _has_own_scale),
    "_upsample_bilinear2d_aa.default": (
        "does not antialias",
        lambda args, node: min(_factors(args, node)) < 1 or _has_own_scale(args, node),
    ),
    "scaled_dot_product_attention.default": (
        "takes neither every mask nor every rank",
        lambda args, _: args["attn_mask"] is not None or args["query"].ndim != 4,
    ),
}
