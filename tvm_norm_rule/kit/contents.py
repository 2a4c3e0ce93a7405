"""What a kit holds: the names that packing and running agree on."""

from dataclasses import dataclass

from ..profile.records import Case

MANIFEST = "kit.json"
FLASHINFER_LIBRARY = "flashinfer_norm.so"
CUTE_LIBRARY = "cute_peers.so"
# The bundles.
SWEEP = "sweep"
CANDIDATES = "candidates"
MODEL = "model"
WHOLE_STEP = "whole-step"
# Beside the whole step's bundle: its decoder, and PyTorch's float32 logits for each context.
RECIPE = "decoder.json"
LOGITS = "logits-{}.npy"
PIPELINE = "get_pipeline"  # the whole step's variant beside stock


@dataclass
class Contents:
    identity: str  # of this packing; results are resumed only with the kit that began them
    packed_by: str
    arch: str
    quick: list[Case]
    sanitized: list[Case]
    is_first: bool = False  # it has only the headline cases, and the whole kit follows
