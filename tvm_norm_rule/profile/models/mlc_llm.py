"""The module that mlc-llm builds from a config, taken out of its own pipeline."""

import copy
import io
import json
import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax
from tvm.ir.transform import Pass
from tvm.target import Target

from ...mlc.hook import FIRST_SCHEDULING_PASS, inserting_passes, with_rule
from ...pipeline import stock_scheduling
from ...stored import ProfileError
from .model import Entry, Model, entries_of, take_refusals

_CACHE_MAKER = "create_tir_paged_kv_cache"
_PAGE = 16
_NO_CUBLAS = "cuBLAS is not enabled"


@tvm_ffi.register_error  # or it leaves a pass as a plain RuntimeError
class _FarEnough(Exception):
    pass


def from_mlc_config(
    keys: dict[str, Any],
    target: Target,
    opt: str,
    function: str | None,
    sizes: Mapping[str, int],
    context: int,
) -> Model:
    """Lower it as mlc-llm does.

    `sizes` has `seq_len` for the prompt, and `batch_size`, which picks the batch functions.
    """
    mod, pipeline = _exported(keys, target, opt)
    vocabulary = keys.get("vocab_size") or keys["model_config"].get("vocab_size")
    sizes = {"vocab_size": vocabulary, **sizes} if vocabulary else sizes
    entries = entries_of(mod, function, sizes) if function else _both_steps(mod, sizes)
    wanted = {entry.function for entry in entries}
    for name, func in mod.functions_items():  # each would be lowered, twice
        is_step = isinstance(func, relax.Function) and "cache" not in name.name_hint
        if is_step and name.name_hint not in wanted:
            del mod[name]
    try:
        stock = _lowered(mod, pipeline, target, [])
    except Exception as error:  # mlc-llm raises a plain one
        if _NO_CUBLAS not in str(error):
            raise
        raise ProfileError(
            f"mlc-llm's options {opt!r} need cuBLAS, which this TVM lacks; give --opt O0"
        ) from error
    shipped = _lowered(mod, pipeline, target, [inserting_passes(target, None, [])])
    shipped, declined = take_refusals(shipped, target)

    def build() -> Any:
        with target, tvm.transform.PassContext(config={"tirx.disable_cse_tir": True}):
            return relax.build(
                mod.clone(), target, relax_pipeline=with_rule(pipeline, target, lambda _: None)
            )

    model = Model(stock, shipped, entries, declined, _schedule(target), build)
    model.state = lambda machine, entry: _cache(machine, entry, context)
    if (shards := keys.get("tensor_parallel_shards", 1)) != 1:
        model.notes.append(f"The figures are those of one of {shards} shards.")
    return model


def _both_steps(mod: tvm.IRModule, sizes: Mapping[str, int]) -> list[Entry]:
    batch = sizes["batch_size"]
    prefix = "batch_" if sizes["batch_size"] > 1 else ""
    prompt = {**sizes, "seq_len": sizes["seq_len"] * batch}
    steps = [
        Entry("Prefill", f"{prefix}prefill", prompt),
        Entry("Decode", f"{prefix}decode", sizes),
    ]
    held = {name.name_hint for name in mod.functions}
    found = [step for step in steps if step.function in held]
    if not found:
        names = ", ".join(entry.function for entry in entries_of(mod, None, sizes))
        raise ProfileError(
            f"the model has no {prefix}prefill or decode; give --function, one of {names}"
        )
    return found


def _exported(keys: dict[str, Any], target: Target, opt: str) -> tuple[tvm.IRModule, Pass]:
    """Return what mlc-llm's `compile` would hand to TVM."""
    from mlc_llm.interface.compile import compile as compile_model
    from mlc_llm.interface.compiler_flags import ModelConfigOverride, OptimizationFlags
    from mlc_llm.quantization import QUANTIZATION
    from mlc_llm.support.auto_config import detect_model_type

    if keys.get("quantization") not in list(QUANTIZATION):
        raise ProfileError(f"mlc-llm has no quantization {keys.get('quantization')!r}")
    found = []

    def keep(mod: tvm.IRModule, _: Any, pipeline: Pass) -> None:
        found.append((mod, pipeline))
        raise _FarEnough

    logging.getLogger("mlc_llm").setLevel(logging.ERROR)
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(io.StringIO()),
        suppress(_FarEnough),
    ):
        (path := Path(folder) / "config.json").write_text(json.dumps(keys))
        compile_model(
            config=copy.deepcopy(keys),
            quantization=QUANTIZATION[keys["quantization"]],
            model_type=detect_model_type("auto", path),
            target=target,
            opt=OptimizationFlags.from_str(opt),
            build_func=keep,
            system_lib_prefix="",
            output=path.with_suffix(".so"),
            overrides=ModelConfigOverride(),
        )
    return found[0]


def _lowered(
    mod: tvm.IRModule, pipeline: Pass, target: Target, instruments: list[Any]
) -> tvm.IRModule:
    """Return the module just before it is scheduled, as the instruments leave it."""
    found = []

    @tvm.ir.instrument.pass_instrument
    class Stop:
        def should_run(self, mod: tvm.IRModule, info: Any) -> bool:
            if info.name == FIRST_SCHEDULING_PASS:
                found.append(mod.clone())
                raise _FarEnough
            return True

    context = tvm.transform.PassContext(instruments=[*instruments, Stop()])
    with target, suppress(_FarEnough), context:
        pipeline(mod.clone())
    if not found:
        raise ProfileError(f"this mlc-llm has no pass {FIRST_SCHEDULING_PASS} to stop at")
    return found[0]


def _schedule(target: Target) -> list[Pass]:
    from mlc_llm.compiler_pass.low_batch_specialization import LowBatchGemvSpecialize

    return [LowBatchGemvSpecialize(), *stock_scheduling(target, falls_through=False)]


@contextmanager
def _cache(machine: relax.VirtualMachine, entry: Entry, context: int) -> Iterator[Any]:
    """Make a paged KV cache in the middle of a step. For decode it holds `context` tokens."""
    call = tvm.get_global_func
    shape = tvm_ffi.Shape
    batch = entry.sizes["batch_size"] if "batch" in entry.function else 1
    is_decode = "decode" in entry.function
    new, held = (1, context - 1) if is_decode else (entry.sizes["seq_len"] // batch, 0)
    room = batch * (held + new + _PAGE)
    cache = machine[_CACHE_MAKER](*(shape([size]) for size in (batch, room, room, _PAGE, 0)))
    sequences = shape(range(batch))
    for sequence in range(batch):
        call("vm.builtin.kv_state_add_sequence")(cache, sequence)
    if held:
        call("vm.builtin.kv_state_begin_forward")(cache, sequences, shape([held] * batch))
        call("vm.builtin.kv_state_end_forward")(cache)
    call("vm.builtin.kv_state_begin_forward")(cache, sequences, shape([new] * batch))
    yield cache
    call("vm.builtin.kv_state_end_forward")(cache)
