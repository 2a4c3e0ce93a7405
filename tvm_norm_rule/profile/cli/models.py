"""From `--model` and its options to a model and a title."""

import logging
import sys
from argparse import Namespace
from importlib.util import find_spec
from typing import Any

from ...stored import ProfileError
from ..models import sources
from ..models.config import QUANTIZATIONS, ModelConfig, config_of

logger = logging.getLogger("tvm_norm_rule.profile")
_DEFAULTS: dict[str, Any] = {"quantization": "q4f16_1", "prefill": 128, "batch": 1, "context": 512}
_NO_MLC = "mlc-llm cannot be imported"


class GeneratingRequest:
    """Takes the place of a `Request` with `--from-transformers`."""

    def __init__(self, options: Namespace) -> None:
        self._options = options
        if given := next(
            (n for n in ("quantization", "batch", "size", "opt") if getattr(options, n)), None
        ):
            raise ProfileError(f"--{given} does not go with --from-transformers")
        self._context = options.context or _DEFAULTS["context"]
        self._prefill = options.prefill or min(_DEFAULTS["prefill"], self._context)
        self.title = (
            f"{options.model}, from_transformers: prefill {self._prefill}, context {self._context}"
        )

    def model(self, target: Any) -> Any:
        from ..models.generating import generating_module
        from ..models.model import entries_of, from_module

        mod = generating_module(self._options.model, self._context)
        entries = entries_of(mod, self._options.function, {"length": self._prefill})
        return from_module(mod, target, entries)


class Request:
    """Checks all that it can without a compiler."""

    def __init__(self, options: Namespace) -> None:
        self._options = options
        self._source = sources.find_source(options.model)
        is_mlc = self._source.kind == sources.MLC
        has_mlc = is_mlc and ("mlc_llm" in sys.modules or find_spec("mlc_llm") is not None)
        self._uses_mlc = has_mlc and options.target != "llvm"
        self._config: ModelConfig | None = None
        if self._source.kind not in (sources.CONFIG, sources.MLC):
            self._refuse((*_DEFAULTS, "opt"), f"does not go with {self._source.kind}; give --size")
            self.title = options.model + "".join(f", {n} = {v}" for n, v in options.size.items())
            return
        if is_mlc and not isinstance(self._source.keys.get("model_config"), dict):
            raise ProfileError(f"{self._source.path}: model_config is missing")
        # On the CPU a large model's unscheduled kernels take a quarter of a second for each token.
        defaults = _DEFAULTS | ({"prefill": 6} if options.target == "llvm" else {})
        defaults["quantization"] = self._source.keys.get("quantization") if is_mlc else "q4f16_1"
        for name, default in defaults.items():
            setattr(options, name, getattr(options, name) or default)
        self._why_not_mlc = "the target is the CPU" if has_mlc else _NO_MLC
        if not self._uses_mlc:
            self._config = self._decoder_config(is_mlc)
        sizes = (
            options.model,
            options.quantization,
            options.batch,
            options.prefill,
            options.context,
        )
        self.title = "{}, {}: batch {}, prefill {}, context {}".format(*sizes)

    def _refuse(self, names: tuple[str, ...], why: str) -> None:
        if given := next((name for name in names if getattr(self._options, name)), None):
            raise ProfileError(f"--{given} {why}")

    def _decoder_config(self, is_mlc: bool) -> ModelConfig:
        options = self._options
        source = self._source
        self._refuse(("size", "opt"), "does not go with the built-in decoder")
        try:
            config = config_of(source.keys, source.path)
            if options.quantization not in list(QUANTIZATIONS):
                raise ProfileError(f"{source.path}: the decoder has no {options.quantization}")
            if is_mlc and source.keys.get("tensor_parallel_shards", 1) != 1:
                raise ProfileError(f"{source.path}: the decoder has no shards")
        except ProfileError as error:
            more = f"; mlc-llm's own model is not used, as {self._why_not_mlc}" * is_mlc
            raise ProfileError(f"{error}{more}") from error
        if (most := config.learned_positions) and max(options.prefill, options.context) > most:
            raise ProfileError(f"the model has {most} positions, fewer than --prefill or --context")
        return config

    def model(self, target: Any) -> Any:
        model = self._load(target)
        model.asked_sizes = tuple(self._options.size)
        return model

    def _load(self, target: Any) -> Any:
        from ..models.decoder import decoder_model
        from ..models.files import load_module
        from ..models.mlc_llm import from_mlc_config
        from ..models.model import entries_of, from_module

        options = self._options
        source = self._source
        if self._uses_mlc:
            keys = source.keys | {"quantization": options.quantization}
            sizes = {"seq_len": options.prefill, "batch_size": options.batch, **options.size}
            return from_mlc_config(
                keys, target, options.opt or "O2", options.function, sizes, options.context
            )
        if self._config:
            sizes_of_steps = (options.batch, options.prefill, options.context)
            model = decoder_model(
                self._config, options.quantization, sizes_of_steps, target, options.function
            )
            if source.kind == sources.MLC:
                model.notes.append(
                    f"This is the built-in decoder at the config's sizes, as {self._why_not_mlc}. "
                    "Its attention is not mlc-llm's."
                )
            return model
        assert source.path
        if source.kind in sources.RUNS_CODE:
            logger.info("loading %s, which can run code", source.kind)
        mod = load_module(source.path, source.kind)
        return from_module(mod, target, entries_of(mod, options.function, options.size))
