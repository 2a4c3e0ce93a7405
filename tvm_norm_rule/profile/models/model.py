"""A model as it is profiled: lowered to kernels both as TVM would build it, and with the rule."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.ir.transform import Pass
from tvm.target import Target

from ... import compat
from ...compat import GLOBAL_SYMBOL
from ...decoder.marks import LIMIT_ATTRIBUTE, STEP_ATTRIBUTE
from ...pipeline import (
    get_pipeline,
    passes_to_kernels,
    stock_passes_to_kernels,
    stock_scheduling,
    to_kernels,
)
from ...stored import ProfileError
from ...verdicts import DECLINED_ATTRIBUTE, explain_kernels
from ...workarounds.kernels import RepairKernels
from ...workarounds.weights import ReadWeightsInPlace
from .fused_modules import keeping_modules

_PROMPT = 128  # tokens, unless another `length` is asked for


@dataclass(frozen=True)
class Entry:
    """A function to profile."""

    phase: str  # its name in the tables
    function: str
    sizes: Mapping[str, int]
    shape: tuple[int, ...] = ()  # the value of a parameter that is a shape


@dataclass
class Model:
    stock: tvm.IRModule
    shipped: tvm.IRModule
    entries: list[Entry]
    declined: dict[str, str]  # the reason, by the name of a kernel in `shipped`
    stock_schedule: list[Pass]
    build: Callable[[], Any]  # the shipped model, whole
    # The arguments of an entry that are no tensors, for one run of the whole.
    state: Callable[[relax.VirtualMachine, Entry], AbstractContextManager[Any]] = lambda *_: (
        nullcontext()
    )
    # As TVM's default pipeline builds it, where that copies weights that `stock` reads in place.
    default: tvm.IRModule | None = None
    notes: list[str] = field(default_factory=list)
    asked_sizes: tuple[str, ...] = ()  # by the user, so one that is not needed is a mistake


def from_module(
    mod: tvm.IRModule, target: Target, entries: list[Entry], fuses: bool = True
) -> Model:
    """Lower it as `get_pipeline` does. A module that is already lowered is taken as it is.

    Stock gets the passes that `get_pipeline` has for other kernels, so the rule is not credited
    with what those save.
    """
    stock = to_kernels(mod, target, keeping_modules(stock_passes_to_kernels(target)))
    shipped = stock
    declined = dict[str, str]()
    if fuses:
        shipped, declined = take_refusals(
            to_kernels(mod, target, keeping_modules(passes_to_kernels(target))), target
        )
    repaired = _with_repairs_by_name(stock, target)
    return Model(
        repaired,
        _with_repairs_by_name(shipped, target) if fuses else repaired,
        entries,
        declined,
        [*stock_scheduling(target), RepairKernels()],
        lambda: tvm.compile(mod, target, relax_pipeline=get_pipeline(target)),
        default=_with_copies_of_weights(mod, target),
    )


def _with_repairs_by_name(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """Repair the kernels that came scheduled, such as cumsum. Built alone, each loses its name."""
    scheduled = {
        name: func
        for name, func in mod.functions_items()
        if isinstance(func, tirx.PrimFunc) and compat.is_scheduled(func)
    }
    repair: Pass = RepairKernels()
    mod = mod.clone()
    with target:
        mod.update(repair(tvm.IRModule(scheduled)))
    return mod


def _with_copies_of_weights(mod: tvm.IRModule, target: Target) -> tvm.IRModule | None:
    in_place: Pass = ReadWeightsInPlace()
    if target.kind.name != "cuda" or tvm_ffi.structural_equal(in_place(mod), mod):
        return None
    return to_kernels(mod, target, stock_passes_to_kernels(target, reads_weights_in_place=False))


def take_refusals(mod: tvm.IRModule, target: Target) -> tuple[tvm.IRModule, dict[str, str]]:
    """Return the module without the marks on declined kernels, and the reason for each.

    Without its mark, such a kernel is seen to be the same as stock's.
    """
    verdicts = explain_kernels(mod, target) if target.kind.name == "cuda" else {}
    reasons = {name: str(verdict) for name, verdict in verdicts.items() if not verdict}
    mod = mod.clone()
    for name in reasons:
        mod[name] = mod[name].without_attr(DECLINED_ATTRIBUTE)
    return mod, reasons


def entries_of(mod: tvm.IRModule, function: str | None, sizes: Mapping[str, int]) -> list[Entry]:
    """Return that function, or else each one that can be called from outside."""
    if not isinstance(mod, tvm.IRModule):
        raise ProfileError(f"a Relax module is needed, not a {type(mod).__name__}")
    functions = {
        compat.name_of(n): f for n, f in mod.functions_items() if isinstance(f, relax.Function)
    }
    public = sorted(name for name, func in functions.items() if GLOBAL_SYMBOL in func.attrs)
    steps = {
        str(f.attrs[STEP_ATTRIBUTE]): n for n, f in functions.items() if STEP_ATTRIBUTE in f.attrs
    }
    if steps and function in (None, *steps):
        names = [function] if function else sorted(steps, reverse=True)
        return [_step_entry(name, steps[name], functions[steps[name]], sizes) for name in names]
    if function is not None and function not in functions:
        raise ProfileError(
            f"the model has no function {function!r}; it has {', '.join(public) or 'none'}"
        )
    if not functions:
        raise ProfileError("the module has no Relax function")
    return [
        Entry(name, name, sizes)
        for name in ([function] if function else public or sorted(functions))
    ]


def _step_entry(step: str, name: str, func: relax.Function, sizes: Mapping[str, int]) -> Entry:
    """Return the kernels behind `prefill` or `decode` in a module of `from_transformers`."""
    most = int(func.attrs[LIMIT_ATTRIBUTE])
    size, default = ("length", min(_PROMPT, most)) if step == "prefill" else ("position", most - 1)
    value = sizes.get(size, default)
    limit = most if step == "prefill" else most - 1
    if type(value) is not int or not 1 <= value <= limit:
        raise ProfileError(f"{step} takes a `{size}` from 1 to {limit} in one step, not {value}")
    # These are the chunk's start and its length, or else the token's position and the token.
    shape = (0, value) if step == "prefill" else (value, 0)
    return Entry(step.capitalize(), name, {size: value}, shape)
