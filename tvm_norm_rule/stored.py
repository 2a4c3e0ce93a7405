"""Reads the JSON that users store into dataclasses, and writes it. It needs nothing of TVM."""

import json
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

# Fifty times the largest sweep. It keeps a file of weights from being read into memory.
MAX_JSON_BYTES = 256 << 20
# Marks a field that older files lack. It is not written while it is empty.
ADDED = {"added": True}


class ProfileError(ValueError):
    """Bad input. The message is one line that names the cause."""


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_JSON_BYTES + 1)
    except OSError as error:
        raise ProfileError(f"cannot read {path}: {error.strerror}") from error
    if len(text) > MAX_JSON_BYTES:
        raise ProfileError(f"{path} is over {MAX_JSON_BYTES >> 20} MiB, too large for a text input")
    return text


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a file, whatever its Unicode encoding and line ends."""
    text = read_bytes(path)
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ProfileError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(data, dict):
        raise ProfileError(f"{path} holds a JSON {type(data).__name__}, not an object")
    return data


def encode(value: Any) -> Any:
    """Return a record as JSON data."""
    if isinstance(value, list):
        return [encode(item) for item in value]
    if not is_dataclass(value):
        return value
    held = ((f, getattr(value, f.name)) for f in fields(value))
    return {f.name: encode(v) for f, v in held if not f.metadata or v not in (None, [], {})}


def decode(kind: Any, data: Any) -> Any:
    """Return JSON data as a value of that type, or raise a TypeError."""
    origin = get_origin(kind)
    args = get_args(kind)
    if origin is UnionType:
        return None if data is None else decode(args[0], data)
    stored: Any = dict if is_dataclass(kind) else (int, float) if kind is float else origin or kind
    if not isinstance(data, stored):
        raise TypeError(f"found {str(data)[:40]!r} in place of a {kind.__name__}")
    if origin is list:
        return [decode(args[0], item) for item in data]
    if origin is dict:
        return {key: decode(args[1], value) for key, value in data.items()}
    if hasattr(kind, "kind_of_stored"):  # it may be of a subclass
        kind = kind.kind_of_stored(data)
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        return kind(
            **{f.name: decode(hints[f.name], data[f.name]) for f in fields(kind) if f.name in data}
        )
    return data
