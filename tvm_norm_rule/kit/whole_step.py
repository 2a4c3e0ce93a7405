"""Times each variant of a decoder as it generates, once its logits are seen to be PyTorch's."""

import time
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm.runtime.vm import VirtualMachine

from ..profile.records import Kernel, Variant
from ..profile.run.bench import Bench, Loader, Settings
from ..profile.run.check import WrongResult
from ..profile.run.clocks import Reading, read_clocks
from ..profile.run.machine import Machine
from ..profile.run.timing import summary
from ..stored import decode, read_json
from . import contents, step_peers
from .step_peers import Decode
from .step_recipe import Recipe, random_decoder, text_of

METHOD = "wall clock from the call for a token until the GPU is idle"
# Of the logits' norm, against float32. PyTorch's bfloat16 has 2%, another token 50%.
_TOLERANCE = 0.08


class WholeStepBench(Bench):
    """A kernel is here a context, and each variant's library is the whole decoder."""

    def __init__(
        self, load: Loader, machine: Machine, settings: Settings, at: Callable[[str], None]
    ) -> None:
        super().__init__(load, machine, settings, at)
        self._folder = Path(str(settings.step_folder))
        self._recipe = decode(Recipe, read_json(self._folder / contents.RECIPE))
        lack = step_peers.lack()
        self._peer_names = () if lack else step_peers.NAMES
        if lack:
            self.notes.append(f"PyTorch's decoder was left out: {lack}.")
        else:
            self.environment["peers"] = step_peers.versions()

    def run(self, kernel: Kernel, failed: Mapping[str, str] | None = None) -> Reading | None:
        kernel.variants += map(Variant, self._peer_names)
        for variant in kernel.variants:
            variant.error = (failed or {}).get(variant.name, variant.error)
        (context,) = kernel.arguments[0].shape
        decoders = self._each_variant(kernel, lambda variant: self._checked(variant, context))

        # They take turns, so each finds none of its data in the cache, and all see the same clocks.
        seconds: dict[str, list[float]] = {name: [] for name in decoders}
        for token in text_of(self._recipe.config, context)[-1]:
            for name, decode_token in decoders.items():
                self._at(name)
                start = time.perf_counter()
                decode_token(token)
                self._machine.device.sync()
                seconds[name].append(time.perf_counter() - start)
        for variant in (v for v in kernel.variants if v.name in seconds):
            if not self._machine.is_stand_in:
                variant.timing = summary(seconds[variant.name], METHOD)
        return read_clocks() if decoders else None

    def _checked(self, variant: Variant, context: int) -> Decode:
        prompt, warm_up, _ = text_of(self._recipe.config, context)
        if variant.name in self._peer_names:
            decode_token = step_peers.behind_prompt(variant.name, self._model, prompt, context)
        else:
            decode_token = self._behind_prompt(variant.steps[0].library, prompt)
        for token in warm_up:
            logits = decode_token(token)()
        wanted = np.load(self._folder / contents.LOGITS.format(context))
        error = np.linalg.norm(logits - wanted) / np.linalg.norm(wanted)
        if not error <= _TOLERANCE:
            raise WrongResult(f"its logits are {error:.0%} away from PyTorch's in float32")
        return decode_token

    def _behind_prompt(self, library: str, prompt: list[int]) -> Decode:
        machine = VirtualMachine(self._load(library), self._machine.device)
        machine["load"](self._weights)
        machine["prefill"](tvm.runtime.tensor(np.array(prompt, "int64")))
        decode_token = machine["decode"]
        return lambda token: decode_token(token).numpy

    @cached_property
    def _weights(self) -> dict[str, tvm.runtime.Tensor]:
        weights = self._recipe.weights.items()
        return {name: tvm.runtime.tensor(weight.values()) for name, weight in weights}

    @cached_property
    def _model(self) -> Any:
        return random_decoder(self._recipe.config)[0].cuda()
