"""One compact transformer decoder in Relax, driven by a config. Its weights are only shapes."""

import math
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from ... import compat
from . import operators
from .config import QUANTIZATIONS, ModelConfig
from .model import Model, entries_of, from_module


def build_decoder(
    config: ModelConfig, quantization: str, batch: int, prefill: int, context: int
) -> tvm.IRModule:
    """Build `Prefill` for `prefill` tokens, and `Decode` for one with `context` in its cache."""
    builder = relax.BlockBuilder()
    for name, tokens, cached in (("Prefill", prefill, None), ("Decode", 1, context)):
        step = _Step(builder, config, quantization, batch, tokens, cached)
        with builder.function(name):
            with builder.dataflow():
                results = builder.emit_output(relax.Tuple([step.logits(), *step.cache_entries]))
            builder.emit_func_output(results, step.params)
    return builder.get()


def decoder_model(
    config: ModelConfig,
    quantization: str,
    sizes: tuple[int, int, int],
    target: Target,
    function: str | None = None,
) -> Model:
    """Lower the built-in decoder. `sizes` are the batch, the prefill and the context."""
    mod = build_decoder(config, quantization, *sizes)
    entries = entries_of(mod, function and function.capitalize(), {})
    return from_module(mod, target, sorted(entries, key=lambda e: e.phase != "Prefill"))


class _Step:
    def __init__(
        self,
        builder: relax.BlockBuilder,
        config: ModelConfig,
        quantization: str,
        batch: int,
        tokens: int,
        context: int | None,
    ) -> None:
        self._builder = builder
        self._config = config
        self._batch = batch
        self._tokens = tokens
        self._context = context
        self._dtype = QUANTIZATIONS[quantization]
        self._is_quantised = quantization.startswith("q4")
        self._is_gemma = config.family.startswith("gemma")
        self.params: list[relax.Var] = []
        self.cache_entries: list[relax.Expr] = []

    def logits(self) -> relax.Expr:
        config = self._config
        table = self._matrix("embed", config.vocab, config.hidden)
        x = self._embed("embed", table)
        if config.learned_positions:
            x = x + self._embed(
                "positions", self._matrix("positions", config.learned_positions, config.hidden)
            )
        if self._is_gemma:
            x = x * self._number(math.sqrt(config.hidden))
        norms_behind = config.family in ("gemma2", "gemma3_text")
        for window in config.windows:
            x = self._builder.emit(x)
            y = self._attention(self._norm(x), window)
            x = self._builder.emit(x + (self._norm(y) if norms_behind else y))
            y = self._mlp(self._norm(x))
            x = x + (self._norm(y) if norms_behind else y)
        x = self._norm(x)
        x = self._te("last_token", operators.last_token, x) if self._tokens > 1 else x
        table = (
            table
            if config.ties_embeddings
            else self._matrix("lm_head", config.vocab, config.hidden)
        )
        logits = self._cap(self._te("lm_head", operators.linear, x, *table), config.logit_cap)
        return logits if self._dtype == "float32" else relax.op.astype(logits, "float32")

    def _attention(self, x: relax.Expr, window: int | None) -> relax.Expr:
        config = self._config
        heads = config.heads
        groups = config.kv_heads
        size = config.head_dim
        qkv = self._linear("qkv_proj", x, (heads + 2 * groups) * size, "qkv" in config.biases)
        if config.family in ("qwen3", "gemma3_text"):
            qkv = self._with_normed_heads(qkv)

        def split(name: str, first: int, count: int) -> relax.Expr:
            part = self._te(name, operators.take_heads, qkv, first, count, size)
            if name != "v" and not config.learned_positions:
                part = self._te("rope", operators.rotate, part, (self._context or 1) - 1)
            return self._te("heads", operators.group_heads, part, groups)

        q = split("q", 0, heads)
        k = split("k", heads, groups)
        v = split("v", heads + groups, groups)
        self.cache_entries += [k, v]
        if self._context:
            shape = (self._batch, groups, min(self._context, window or self._context), size)
            k = self._param("k_cache", shape)
            v = self._param("v_cache", shape)
        scores = self._te("scores", operators.scores, q, k) * self._number(size**-0.5)
        scores = self._cap(scores, config.score_cap)
        if not self._context:
            reach = min(window or self._tokens, self._tokens)
            scores = self._te("mask", operators.causal_mask, scores, self._tokens, reach)
        mixed = relax.op.matmul(relax.op.nn.softmax(scores), v)
        merged = self._te("merge_heads", operators.merge_heads, mixed, self._tokens)
        return self._linear("o_proj", merged, config.hidden, "o" in config.biases)

    def _with_normed_heads(self, qkv: relax.Expr) -> relax.Expr:
        """Normalise each head of q and k as mlc-llm does: split, normalise, and join again."""
        config = self._config
        rows = (self._batch, self._tokens)
        heads = self._builder.emit(relax.op.reshape(qkv, (*rows, -1, config.head_dim)))
        borders = [config.heads, config.heads + config.kv_heads]
        parts = self._builder.emit(relax.op.split(heads, borders, axis=2))
        q = self._norm(self._builder.emit(parts[0]), "q_norm")
        k = self._norm(self._builder.emit(parts[1]), "k_norm")
        joined = self._builder.emit(relax.op.concat([q, k, parts[2]], axis=2))
        return self._builder.emit(relax.op.reshape(joined, (*rows, -1)))

    def _mlp(self, x: relax.Expr) -> relax.Expr:
        config = self._config
        activate = getattr(relax.op.nn, config.activation)
        biased = "mlp" in config.biases
        if config.family == "gpt2":
            hidden = activate(self._linear("up_proj", x, config.mlp, biased))
        else:
            both = self._linear("gate_up_proj", x, 2 * config.mlp, biased)
            gate = self._te("gate", operators.columns, both, 0, config.mlp)
            hidden = activate(gate) * self._te(
                "up", operators.columns, both, config.mlp, config.mlp
            )
        return self._linear("down_proj", hidden, config.hidden, biased)

    def _norm(self, x: relax.Expr, place: str = "norm") -> relax.Expr:
        x = self._builder.normalize(x)
        eps = self._config.eps
        shape = (self._width(x),)
        weight = self._param(f"{place}_weight", shape)
        if self._config.family == "gpt2":
            return self._te(
                "layer_norm", operators.layer_norm, x, weight, self._param("bias", shape), eps
            )
        if self._is_gemma:
            return self._te("rms_norm", operators.gemma_norm, x, weight, eps)
        return self._builder.emit(relax.op.nn.rms_norm(x, weight, [-1], eps))

    def _embed(self, name: str, table: list[relax.Var]) -> relax.Expr:
        ids = self._param(f"{name}_ids", (self._batch, self._tokens), "int32")
        return self._te(name, operators.embed, ids, *table, width=self._config.hidden)

    def _linear(self, name: str, x: relax.Expr, outputs: int, biased: bool = False) -> relax.Expr:
        y = self._te(name, operators.linear, x, *self._matrix(name, outputs, self._width(x)))
        return y + self._param("bias", (outputs,)) if biased else y

    def _matrix(self, name: str, rows: int, width: int) -> list[relax.Var]:
        if not self._is_quantised:
            return [self._param(name, (rows, width))]
        groups = math.ceil(width / operators.PER_SCALE)
        words = groups * operators.PER_SCALE // operators.PER_WORD
        return [
            self._param(name, (rows, words), "uint32"),
            self._param(f"{name}_scales", (rows, groups)),
        ]

    def _cap(self, x: relax.Expr, cap: float | None) -> relax.Expr:
        return relax.op.tanh(x / self._number(cap)) * self._number(cap) if cap else x

    def _param(self, name: str, shape: tuple[int, ...], dtype: str | None = None) -> relax.Var:
        self.params.append(relax.Var(name, compat.TensorType(shape, dtype or self._dtype)))
        return self.params[-1]

    def _te(
        self, name: str, operator: Callable, x: relax.Expr, *args: Any, **kwargs: Any
    ) -> relax.Expr:
        x = x if isinstance(x, relax.Var) else self._builder.emit(x)
        return self._builder.emit_te(operator, x, *args, primfunc_name_hint=name, **kwargs)

    def _width(self, x: relax.Expr) -> int:
        return int(compat.type_of(self._builder.normalize(x)).shape.values[-1])

    def _number(self, value: float) -> relax.Expr:
        return relax.const(value, self._dtype)
