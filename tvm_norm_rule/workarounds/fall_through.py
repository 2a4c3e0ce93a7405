"""Applies dlight's own rules so that an error in one of them does not end the build."""

import logging
from collections.abc import Sequence

import tvm
from tvm import tirx
from tvm.ir.transform import Pass
from tvm.s_tir import dlight as dl

from ..compat import is_scheduled

logger = logging.getLogger("tvm_norm_rule")


def falling_through(rules: Sequence[dl.ScheduleRule]) -> Pass:
    """Return `ApplyDefaultSchedule(*rules)`, in which a rule that raises counts as declining."""

    @tvm.transform.module_pass(opt_level=0, name="ApplyDefaultSchedule")
    def apply(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        mod = mod.clone()
        for name, func in mod.functions_items():
            if isinstance(func, tirx.PrimFunc):
                mod[name] = _scheduled(name.name_hint, func, rules)
        return mod

    return apply


def _scheduled(name: str, func: tirx.PrimFunc, rules: Sequence[dl.ScheduleRule]) -> tirx.PrimFunc:
    failure = None
    for rule in rules:
        if is_scheduled(func):
            return func
        try:
            func = dl.ApplyDefaultSchedule(rule)(tvm.IRModule({name: func}))[name]
        except Exception as error:  # dlight's rules assert, index and call TVM's primitives
            failure = error
            logger.warning(
                "dlight's %s rule raised on the kernel %s, which goes to the next rule: %s",
                type(rule).__name__,
                name,
                _cause(error),
            )
    if failure and not is_scheduled(func):
        raise RuntimeError(f"none of dlight's rules can schedule the kernel {name}") from failure
    return func


def _cause(error: Exception) -> str:
    """Return the error's first line. A ScheduleError goes on to print the whole function."""
    first = str(error).strip().partition("\n")[0]
    return first if first.startswith(type(error).__name__) else f"{type(error).__name__}: {first}"
