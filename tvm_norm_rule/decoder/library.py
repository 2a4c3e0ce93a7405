"""Puts a decoder's two steps into a module that owns every tensor that they use.

A CUDA graph keeps the addresses of its first run. So callers pass no weight and no cache: each VM
allocates those once, `load` copies into them, and a token arrives as a number.

The functions whose names begin with `_` are not for callers. They have symbols all the same, as
FuseTIR would rearrange a private function's parameters.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax, tirx

from .. import compat
from ..compat import Expr
from ..ir.norm import CONSTANTS_ATTRIBUTE
from ..workarounds.graphs import USE_CUDA_GRAPH
from ..writes.bindings import Run, blocks_of, runs_of
from ..writes.kernels import Write, emit_in_place
from ..writes.order import keep_writes
from ..writes.place import Place
from . import bookkeeping
from .marks import LIMIT_ATTRIBUTE, STEP_ATTRIBUTE

# A VM keeps the result of a function under a number. RewriteCUDAGraph counts its own up from 0.
_STATE_KEY = -1
_COPY = "runtime.TVMTensorCopyFromTo"
_PROMPT = "prompt"
# A step takes the tokens and their positions, then the cache, and then the weights.
_INPUTS = 2


@dataclass(frozen=True)
class Steps:
    """A decoder as it was imported. Each module's `main` is a step."""

    prefill: tvm.IRModule  # for any number of tokens
    decode: tvm.IRModule  # for one
    context: int
    chunk: int  # the most tokens that `prefill` is given
    vocabulary: int
    end_tokens: Sequence[int]
    reads_whole_cache: bool  # also behind the text's end, where a mask hides it


def library_of(steps: Steps) -> tvm.IRModule:
    """Return the module whose functions `from_transformers` lists."""
    return _Library(steps).mod


class _Library:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._builder = relax.BlockBuilder()
        mains = [steps.decode["main"], steps.prefill["main"]]
        cache = mains[0].params[_INPUTS : int(mains[0].attrs[compat.NUM_INPUT])]
        self._cache = [compat.name_of(tensor) for tensor in cache]
        # All that a VM holds on the GPU.
        self._types = {
            compat.name_of(p): compat.type_of(p) for f in mains for p in f.params[_INPUTS:]
        }
        self._weights = [name for name in self._types if name not in self._cache]
        self._types[_PROMPT] = compat.TensorType([steps.context], "int64")

        self._set_position = self._builder.add_func(bookkeeping.set_position(), "set_position")
        self._allocate = self._add_allocate()
        self._add_load()
        self._add_prefill()
        self._add_decode()
        with self._builder.function("end_tokens", []):
            self._builder.emit_func_output(relax.ShapeExpr(list(steps.end_tokens)))
        self.mod = self._builder.get()

    def _add_allocate(self) -> tvm.ir.GlobalVar:
        emit = self._builder.emit
        with self._builder.function("_allocate", [], pure=False):
            size = compat.prim_value(bookkeeping.PROGRESS_SIZE)
            progress = emit(_builtin("vm.builtin.alloc_shape_heap", [size], _progress_type()))
            emit(self._set_position(progress, compat.prim_value(bookkeeping.NOT_LOADED)))
            tensors = [
                emit(relax.op.builtin.alloc_tensor(kind.shape, _dtype(kind), 0))
                for kind in self._types.values()
            ]
            return self._builder.emit_func_output([progress, *tensors])

    def _state(self) -> tuple[relax.Var, dict[str, relax.Expr]]:
        """Emit the way to this VM's progress, and to its tensors on the GPU by name."""
        kind = relax.TupleType([_progress_type(), *self._types.values()])
        args = [self._allocate, compat.prim_value(_STATE_KEY)]
        state = self._builder.emit(_builtin("vm.builtin.cuda_graph.get_cached_alloc", args, kind))
        tensors = {name: relax.TupleGetItem(state, at) for at, name in enumerate(self._types, 1)}
        return self._builder.emit(relax.TupleGetItem(state, 0)), tensors

    def _add_load(self) -> None:
        builder = self._builder
        # Before it copies any, the VM checks each parameter, and names one that does not fit.
        params = [relax.Var(name, self._types[name]) for name in self._weights]
        with builder.function("_copy_weights", params, pure=False):
            progress, tensors = self._state()
            for name, param in zip(self._weights, params):
                builder.emit(_packed(_COPY, param, tensors[name]))
            builder.emit(self._set_position(progress, compat.prim_value(bookkeeping.NO_TEXT)))
            copy = builder.emit_func_output(relax.ShapeExpr([]))

        weights = relax.Var("weights", relax.ObjectType())
        with builder.function("load", [weights], pure=False):
            given = (_item(weights, name, self._types[name]) for name in self._weights)
            builder.emit(copy(*given))
            builder.emit_func_output(relax.Tuple([]))

    def _add_prefill(self) -> None:
        builder, steps = self._builder, self._steps
        from_start = self._add_chunks()
        start_text = bookkeeping.start_text(steps.context, steps.vocabulary)
        clear = self._add_clear() if steps.reads_whole_cache else None
        prompt = _prompt()
        with builder.function("prefill", [prompt], pure=False):
            progress, tensors = self._state()
            builder.emit(builder.add_func(start_text, "start_text")(progress, _on_cpu(prompt)))
            held = relax.op.memory.view(tensors[_PROMPT], compat.type_of(prompt).shape)
            held = builder.emit(held)
            builder.emit(_packed(_COPY, prompt, held))
            builder.emit(_on_cpu(held))  # this waits for the copy, which is on the default stream
            if clear is not None:
                builder.emit(clear(*(tensors[name] for name in self._cache)))
            logits = from_start(held, relax.ShapeExpr([0]))
            builder.emit_func_output(self._flat(logits))

    def _add_chunks(self) -> tvm.ir.GlobalVar:
        """Add the function that reads a chunk of a prompt, and calls itself for the rest."""
        builder, chunk = self._builder, self._steps.chunk
        prompt, start = _prompt(), tirx.Var("start", "int64")
        tokens = compat.type_of(self._steps.prefill["main"].params[0]).shape[1]
        take = builder.add_func(bookkeeping.take_chunk(), "take_chunk")
        step = self._add_step(
            self._steps.prefill,
            "prefill",
            [prompt, relax.Var("chunk", compat.ShapeType([start, tokens]))],
            (take, [prompt], [start]),
            {"tir_var_upper_bound": {compat.name_of(tokens): chunk}, LIMIT_ATTRIBUTE: chunk},
        )

        prompt, start = _prompt(), tirx.Var("start", "int64")
        params = [prompt, relax.Var("first", compat.ShapeType([start]))]
        result = builder.get()[step].ret_ty
        itself = tvm.ir.GlobalVar("_prefill_from")
        kind = relax.FuncType([compat.type_of(_prompt()), compat.ShapeType(ndim=1)], result, False)
        relax.expr._update_type(itself, kind)
        left = compat.type_of(prompt).shape[0] - start
        with builder.function("_prefill_from", params, pure=False):
            _, tensors = self._state()
            at = relax.ShapeExpr([start, tirx.min(left, chunk)])
            logits = builder.emit(self._call(step, [prompt, at], tensors))
            rest = itself(prompt, relax.ShapeExpr([start + chunk]))
            name = builder.emit_func_output(relax.If(left > chunk, rest, logits))
        builder.update_func(name, _with_callees(builder.get()[name], {itself: name}))
        return name

    def _add_clear(self) -> tvm.ir.GlobalVar:
        """Add the function that zeroes the cache. A masked NaN would spoil the next text."""
        builder = relax.BlockBuilder()
        cache = [relax.Var(name, self._types[name]) for name in self._cache]
        with builder.function("main", cache):
            for name, tensor in zip(self._cache, cache):
                whole = Place(list(compat.type_of(tensor).shape.values))
                emit_in_place(builder, Write(tensor, whole, relax.const(0), name))
            builder.emit_func_output(relax.ShapeExpr([]))  # the VM cannot call one without a result
        func = self._moved_here(keep_writes(builder.get(), "main"))
        return self._builder.add_func(func.with_attr(compat.GLOBAL_SYMBOL, "_clear"), "_clear")

    def _add_decode(self) -> None:
        builder, steps = self._builder, self._steps
        numbers = [tirx.Var(name, "int64") for name in ("position", "token")]
        step = self._add_step(
            steps.decode,
            "decode",
            [relax.Var("progress", compat.ShapeType(numbers))],
            (builder.add_func(bookkeeping.put_token(), "put_token"), [], numbers),
            {USE_CUDA_GRAPH: True, LIMIT_ATTRIBUTE: steps.context},
        )
        append = bookkeeping.append_token(steps.context, steps.vocabulary)
        token = tirx.Var("token", "int64")
        with builder.function("decode", [token], pure=False):
            progress, tensors = self._state()
            builder.emit(builder.add_func(append, "append_token")(progress, token))
            as_shape = _packed(
                "vm.builtin.tensor_to_shape", progress, kind=compat.ShapeType(ndim=2)
            )
            builder.emit_func_output(self._flat(self._call(step, [as_shape], tensors)))

    def _add_step(
        self,
        mod: tvm.IRModule,
        name: str,
        inputs: list[relax.Var],
        first_kernel: tuple[tvm.ir.GlobalVar, list[relax.Expr], list[Expr]],
        attributes: dict[str, Any],
    ) -> tvm.ir.GlobalVar:
        """Add an imported step, behind a kernel that makes tokens and positions of `inputs`."""
        main = self._moved_here(mod)
        made, held = main.params[:_INPUTS], main.params[_INPUTS:]
        kernel, tensors, numbers = first_kernel
        normalize = self._builder.normalize
        call = normalize(compat.call_tir(kernel, tensors, list(map(compat.type_of, made)), numbers))
        both = relax.DataflowVar("made", compat.type_of(call))
        items = [normalize(relax.TupleGetItem(both, at)) for at in range(_INPUTS)]
        bindings = [relax.VarBinding(both, call), *map(relax.VarBinding, made, items)]
        body = normalize(blocks_of([Run(True, bindings), *runs_of(main)], main.body.body))

        params = [*inputs, *held]
        weights = range(len(inputs) + len(self._cache), len(params))
        attributes = attributes | {
            compat.NUM_INPUT: len(inputs),  # the others keep their addresses
            CONSTANTS_ATTRIBUTE: list(weights),
            STEP_ATTRIBUTE: name,
            compat.GLOBAL_SYMBOL: f"_{name}",
        }
        step = relax.Function(params, body, None, is_pure=False).with_attr(attributes)
        return self._builder.add_func(step, f"_{name}")

    def _moved_here(self, mod: tvm.IRModule) -> relax.Function:
        """Add the functions that a module's `main` calls, and return that with their new names."""
        names = {
            name: self._builder.add_func(func, name.name_hint)
            for name, func in mod.functions_items()
            if name.name_hint != "main"
        }
        return _with_callees(mod["main"], names)

    def _call(self, step: tvm.ir.GlobalVar, inputs: list, tensors: dict) -> relax.Call:
        held = self._builder.get()[step].params[len(inputs) :]
        return step(*inputs, *(tensors[compat.name_of(param)] for param in held))

    def _flat(self, logits: relax.Expr) -> relax.Expr:
        """Drop the axes of the batch and the tokens, without a launch."""
        logits = self._builder.emit(logits)
        shape = relax.ShapeExpr([compat.type_of(logits).shape[-1]])
        return _packed(
            "vm.builtin.reshape", logits, shape, kind=compat.TensorType(shape, "float32")
        )


def _with_callees(func: relax.Function, names: dict) -> relax.Function:
    @relax.expr_functor.mutator
    class Renamer(relax.PyExprMutator):
        def visit_global_var_(self, name: tvm.ir.GlobalVar) -> relax.Expr:
            return names.get(name, name)

    return Renamer().visit_expr(func)


def _dtype(kind: Any) -> str:
    return str(getattr(kind.dtype, "dtype", kind.dtype))


def _progress_type() -> Any:
    return compat.TensorType([bookkeeping.PROGRESS_SIZE], "int64")


def _prompt() -> relax.Var:
    return relax.Var("tokens", compat.TensorType([tirx.Var("length", "int64")], "int64"))


def _item(mapping: relax.Var, key: str, kind: Any) -> relax.Call:
    return _packed("ffi.MapGetItemOrMissing", mapping, relax.utils.convert_to_expr(key), kind=kind)


def _on_cpu(tensor: relax.Var) -> relax.Call:
    device = map(compat.prim_value, (tvm.cpu().dlpack_device_type(), 0))
    return _packed("vm.builtin.to_device", tensor, *device, kind=compat.type_of(tensor))


def _packed(name: str, *args: relax.Expr, kind: Any = None) -> relax.Call:
    return relax.Call(relax.ExternFunc(name), list(args), None, [kind or relax.ObjectType()])


def _builtin(name: str, args: list[relax.Expr], kind: Any) -> relax.Call:
    """Call a function of the runtime that also takes the VM."""
    return relax.op.call_builtin_with_ctx(name, args, ty_args=kind)
