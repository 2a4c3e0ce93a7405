"""Times a model's calls into libraries and the KV cache, by running it whole in the Relax VM."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ... import compat
from ...cuda import nvrtc
from ...modules import SIZE_NAMES_ATTRIBUTE
from ..interrupt import stop_if_interrupted
from ..models.model import Entry, Model
from ..records import Argument, Kernel, Profile, first_line
from ..run import tensors
from ..run.machine import Machine
from ..run.timing import summary
from .calls import size_of

logger = logging.getLogger("tvm_norm_rule.profile")
METHOD = "one call at a time in the VM, launch cost included, warm cache"
_RUNS = 5
# They would wait for the other shards.
_BETWEEN_SHARDS = ("runtime.disco.", "mlc.multi_gpu.")


def time_library_calls(profile: Profile, model: Model, machine: Machine) -> None:
    calls = [k for k in profile.kernels if k.is_library_call and not _is_shared(k.symbol or "")]
    if not calls:
        return
    logger.info("building the whole model, to time its calls into libraries")
    try:
        with nvrtc.compiling_for(str(profile.arch)):
            whole = relax.VirtualMachine(model.build(), machine.device)
        for entry in model.entries:
            _time_step(whole, model, entry, [k for k in calls if k.phase == entry.phase], machine)
    except Exception as error:  # a library may be missing here, and the kernels' times still hold
        stop_if_interrupted()
        profile.notes.append(f"The whole model did not run: {first_line(error)}")


def _is_shared(name: str) -> bool:
    return name.startswith(_BETWEEN_SHARDS)


def _time_step(
    whole: relax.VirtualMachine, model: Model, entry: Entry, calls: list[Kernel], machine: Machine
) -> None:
    wanted = {kernel.symbol for kernel in calls}
    spent = defaultdict(list)
    started = [0.0]

    def instrument(_: Any, name: str, is_before: bool, *__: Any) -> Any:
        if is_before and _is_shared(name):
            return relax.VMInstrumentReturnKind.SKIP_RUN
        if name in wanted:
            machine.device.sync()
            if not is_before:
                spent[name].append(time.perf_counter() - started[0])
            started[0] = time.perf_counter()
        return relax.VMInstrumentReturnKind.NO_OP

    func = model.shipped[entry.function]
    size = partial(size_of, sizes=entry.sizes, names=func.attrs.get(SIZE_NAMES_ATTRIBUTE, {}))
    values = [_random(compat.type_of(param), size, machine) for param in func.params]
    whole.set_instrument(instrument)
    samples = defaultdict(list)
    for _ in range(_RUNS + 1 if calls else 0):
        spent.clear()
        with model.state(whole, entry) as state:
            whole[entry.function](*(state if value is None else value for value in values))
        for name, seconds in spent.items():
            samples[name].append(float(np.mean(seconds)))
    for kernel in (kernel for kernel in calls if kernel.symbol in samples):
        variant = kernel.variants[0]
        variant.absent = "it ran, under a stand-in driver" if machine.is_stand_in else None
        if not machine.is_stand_in:
            variant.timing = summary(samples[str(kernel.symbol)][1:], METHOD)  # the first warms up


def _random(kind: Any, size: Callable[[compat.Expr], int], machine: Machine) -> Any:
    if hasattr(kind, "fields"):
        return [_random(each, size, machine) for each in kind.fields]
    if isinstance(kind, compat.ShapeType):
        return tvm.runtime.ShapeTuple(list(map(size, kind.values)))
    if not isinstance(kind, compat.TensorType):
        return None
    dtype = str(getattr(kind.dtype, "dtype", kind.dtype))
    shape = list(map(size, kind.shape.values))
    role = "index" if dtype.startswith("int") else "input"
    return tensors.allocate([Argument(shape, dtype, role)], machine.device)[0]
