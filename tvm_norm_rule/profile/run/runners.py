"""Something that can be timed: a variant bound to its tensors."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial

import tvm
from tvm.runtime import Tensor

from ..records import Argument, Case, Variant


@dataclass(frozen=True)
class Runner:
    calls: list[Callable[[], object]]  # one for each set of tensors
    outputs: Callable[[], list[Tensor]]  # of the first call
    on_stream: Callable[[int], AbstractContextManager]  # sends the calls to a CUDA stream
    time_evaluator: Callable[[int], float] | None = None  # seconds a call, over this many


class NotCovered(Exception):
    """A peer has no kernel for this case."""


@dataclass
class Peers:
    # Each makes a runner from a case, its arguments and the sets of their values.
    found: dict[str, Callable[[Case, list[Argument], list[list]], Runner]] = field(
        default_factory=dict
    )
    versions: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@contextmanager
def tvm_stream(device: tvm.runtime.Device, stream: int) -> Iterator[None]:
    device.set_raw_stream(stream)
    try:
        yield
    finally:
        device.set_raw_stream(0)


def library_runner(
    variant: Variant,
    load: Callable[[str], tvm.runtime.Module],
    arguments: list[Argument],
    sets: list[list],
    device: tvm.runtime.Device,
) -> Runner:
    modules = [load(step.library) for step in variant.steps]
    functions = [module["main"] for module in modules]
    bound = [[[values[i] for i in step.arguments] for step in variant.steps] for values in sets]

    def call_on(per_step: list[list]) -> Callable[[], None]:
        def call() -> None:
            for function, values in zip(functions, per_step):
                function(*values)

        return call

    def time_evaluator(number: int) -> float:
        timers = (module.time_evaluator("main", device, number=number) for module in modules)
        return sum(timer(*values).mean for timer, values in zip(timers, bound[0]))

    outputs = [value for value, argument in zip(sets[0], arguments) if argument.is_result]
    return Runner(
        list(map(call_on, bound)), lambda: outputs, partial(tvm_stream, device), time_evaluator
    )
