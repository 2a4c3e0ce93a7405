"""Applies the workarounds for TVM's own kernels, before they are scheduled and after."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.target import Target

from .. import compat
from ..ir.norm import NORM_ATTRIBUTE
from ..schedule.device import Device
from .algebra import without_false_identities
from .bool_vectors import without_bool_vectors
from .cpu_math import with_library_calls
from .cumsum import with_barriers_in_scan
from .empty_sums import with_separate_starts
from .lookups import with_checked_lookups, with_unwrapped_indices
from .nans import keeping_nans, without_wide_extremes
from .narrow_floats import NARROW_TYPES, with_emulated
from .ordering import sorting_nans_last
from .scatters import with_checked_scatters
from .stray_stores import with_guarded_results

# Marks a module from one of the importers, whose kernels are repaired in any pipeline.
IMPORTED_ATTRIBUTE = "tvm_norm_rule.imported"
_REPAIRED_ATTRIBUTE = "tvm_norm_rule.repaired"


@tvm.transform.module_pass(opt_level=0, name="PrepareForRepairs")
def prepare_for_repairs(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
    """Prepare the kernels that were made from operators. One written by hand keeps its meaning."""
    mod = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc) and not compat.is_scheduled(func):
            is_imported = IMPORTED_ATTRIBUTE in mod.attrs
            mod[name] = keeping_nans(with_unwrapped_indices(func) if is_imported else func)
    return mod


@tvm.transform.module_pass(opt_level=0, name="RepairKernels")
class RepairKernels:
    """Repairs the scheduled kernels for the current target. A second run changes nothing."""

    def __init__(
        self,
        only_if_imported: bool = False,
        where: Callable[[tirx.PrimFunc], bool] = lambda _: True,
    ) -> None:
        self._only_if_imported = only_if_imported
        self._where = where

    def transform_module(self, mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        target = Target.current(allow_none=True)
        is_imported = IMPORTED_ATTRIBUTE in mod.attrs
        if target is None or target.kind.name not in ("cuda", "llvm"):
            return mod
        if self._only_if_imported and not is_imported:
            return mod
        mod = mod.clone()
        for name, func in mod.functions_items():
            if not isinstance(func, tirx.PrimFunc) or not self._where(func):
                continue
            if NORM_ATTRIBUTE not in func.attrs and _REPAIRED_ATTRIBUTE not in func.attrs:
                marked = keeping_nans(with_unwrapped_indices(func)) if is_imported else func
                repaired = _repaired(name.name_hint, marked, target)
                if not repaired.same_as(func):
                    mod[name] = repaired.with_attr(_REPAIRED_ATTRIBUTE, True)
        return mod


def is_reshape(func: tirx.PrimFunc) -> bool:
    """Return whether TVM may put a view in place of a call of it."""
    tensors = [buffer for buffer in compat.buffer_params(func) if buffer is not None]
    is_copy = len(tensors) == 2 and NORM_ATTRIBUTE not in func.attrs
    return is_copy and bool(relax.analysis.has_reshape_pattern(func))


def _repaired(name: str, func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    func = with_checked_scatters(with_checked_lookups(func))
    func = without_false_identities(func, is_for_cpu=target.kind.name == "llvm")
    if target.kind.name != "cuda":
        return with_emulated(with_library_calls(with_separate_starts(func)), NARROW_TYPES)
    func = without_wide_extremes(sorting_nans_last(name, func))
    return with_emulated(_with_sound_accesses(name, func), Device.of(target).emulated_types)


def repair_accesses(mod: tvm.IRModule) -> tvm.IRModule:
    """Repair only the races and the stray accesses of a module's scheduled CUDA kernels.

    This is for a model whose arithmetic and indices are its own business, as mlc-llm's are.
    """
    mod = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc) and NORM_ATTRIBUTE not in func.attrs:
            mod[name] = _with_sound_accesses(name.name_hint, func)
    return mod


def _with_sound_accesses(name: str, func: tirx.PrimFunc) -> tirx.PrimFunc:
    return with_guarded_results(without_bool_vectors(with_barriers_in_scan(name, func)))
