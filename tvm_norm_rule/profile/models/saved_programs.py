"""Opens what `torch.export.save` has written, without the classes that hold its tensors.

A model of transformers returns a ModelOutput, which PyTorch loads only where that class is
registered. The profiler needs just the tensors, so any container will do in its place.
"""

import json
import logging
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ...patching import with_attributes


def load_program(path: Path) -> torch.export.ExportedProgram:
    for name in _container_names(path):
        if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            _register_stand_in(name)
    # PyTorch logs why it cannot load a file, and then raises an error that points to that log.
    causes: list[BaseException] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        causes.extend(filter(None, (record.exc_info or ())[1:2]))
        return False

    try:
        with with_attributes(logging.getLogger("torch.export"), filters=[keep_cause]):
            return torch.export.load(path)
    except Exception:
        if causes:
            raise causes[0] from None
        raise


def _container_names(path: Path) -> Iterator[str]:
    with zipfile.ZipFile(path) as archive:
        for name in (name for name in archive.namelist() if name.endswith("models/model.json")):
            for module in json.loads(archive.read(name))["graph_module"]["module_call_graph"]:
                for key in ("in_spec", "out_spec") if module["signature"] else ():
                    _, tree = json.loads(module["signature"][key])
                    yield from _types_in(tree)


def _types_in(tree: dict[str, Any]) -> Iterator[str]:
    if tree["type"] is not None:
        yield tree["type"]
    for child in tree["children_spec"]:
        yield from _types_in(child)


def _register_stand_in(name: str) -> None:
    class Container:
        def __init__(self, children: Any, context: Any) -> None:
            self.children = list(children)
            self.context = context

    def with_keys(held: Container) -> tuple[list, Any]:
        return [
            (pytree.SequenceKey(at), each) for at, each in enumerate(held.children)
        ], held.context

    pytree._private_register_pytree_node(
        Container,
        lambda held: (held.children, held.context),
        Container,
        serialized_type_name=name,
        to_dumpable_context=lambda context: context,
        from_dumpable_context=lambda context: context,
        flatten_with_keys_fn=with_keys,
    )
