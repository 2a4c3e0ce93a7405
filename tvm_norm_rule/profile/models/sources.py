"""Tells what `--model` names. It needs no compiler, so a wrong file is refused at once."""

import difflib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...stored import ProfileError, read_json
from .presets import PRESETS

CONFIG = "a transformers config"
MLC = "an mlc-llm config"
ONNX = "an ONNX model"
TORCH_EXPORT = "a torch.export program"
RELAX_JSON = "a Relax module in JSON"
SCRIPT = "TVMScript"
# Loading these runs whatever code the file holds.
RUNS_CODE = (TORCH_EXPORT, SCRIPT)
MLC_FILE = "mlc-chat-config.json"
_BY_SUFFIX = {".onnx": ONNX, ".pt2": TORCH_EXPORT, ".py": SCRIPT}


@dataclass(frozen=True)
class Source:
    kind: str
    path: Path | None  # None for a preset
    keys: dict[str, Any] = field(default_factory=dict)  # of a config


def model_path(model: str) -> Path:
    path = Path(os.path.expanduser(model))  # pathlib raises for an unknown user
    if not os.path.isdir(path):
        return path
    has_only_mlc = (path / MLC_FILE).exists() and not (path / "config.json").exists()
    return path / (MLC_FILE if has_only_mlc else "config.json")


def files_of(model: str) -> list[Path]:
    """Return every file that loading the model reads. ONNX may keep its weights in others."""
    path = model_path(model)
    if _BY_SUFFIX.get(path.suffix.lower()) != ONNX or find_spec("onnx") is None:
        return [path]
    import onnx

    try:
        graph = onnx.load(path, load_external_data=False)
    except Exception:  # loading it fails too, and says why before anything is written
        return [path]
    return [path, *(path.parent / location for location in _locations_in(graph))]


def _locations_in(message: Any) -> Iterator[str]:
    """Yield the external file of each tensor, be it in a constant, a branch or a function."""
    for entry in getattr(message, "external_data", ()):
        if entry.key == "location":
            yield entry.value
    for descriptor in message.DESCRIPTOR.fields:
        if descriptor.message_type is None:
            continue
        value = getattr(message, descriptor.name)
        if not hasattr(value, "DESCRIPTOR"):  # it is repeated
            for inner in value:
                yield from _locations_in(inner)
        elif message.HasField(descriptor.name):
            yield from _locations_in(value)


def find_source(model: str) -> Source:
    if model.lower() in PRESETS:
        return Source(CONFIG, None, PRESETS[model.lower()])
    path = model_path(model)
    kind = _BY_SUFFIX.get(path.suffix.lower())
    if path.suffix.lower() == ".txt":
        raise ProfileError(
            f"{path} is not loaded, as TVMScript is Python and loading would run it; "
            "rename it to .py if you trust it"
        )
    if not os.path.lexists(path) and path.suffix != ".json" and kind is None:
        close = difflib.get_close_matches(model.lower(), PRESETS, n=1)
        hint = f"did you mean {close[0]}?" if close else "give the path of a model, or"
        raise ProfileError(f"unknown model {model!r}; {hint} presets: {', '.join(PRESETS)}")
    if kind is not None:
        try:
            with path.open("rb") as file:
                is_empty = not file.read(1)
        except OSError as error:
            raise ProfileError(f"cannot read {path}: {error.strerror}") from error
        if is_empty:
            raise ProfileError(f"{path} is empty")
        return Source(kind, path)
    keys = read_json(path)
    if "nodes" in keys and "root_index" in keys:
        return Source(RELAX_JSON, path)
    return Source(MLC if "model_config" in keys or path.name == MLC_FILE else CONFIG, path, keys)
