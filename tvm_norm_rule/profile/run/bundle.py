"""A folder of compiled kernels and a manifest, to measure on a machine without the compiler."""

import contextlib
import hashlib
import multiprocessing
import os
import re
import shutil
import struct
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import tvm

from ...cuda import nvrtc
from ...stored import ProfileError
from ..interrupt import stop_if_interrupted
from ..output import real_path
from ..records import Profile, read_profile

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Code:
    libraries: Mapping[str, tvm.runtime.Module]
    cubins: Mapping[str, bytes]  # by CUDA source, so that a bundle needs no NVRTC


def is_bundle_name(name: str) -> bool:
    return name == MANIFEST or name.endswith((".so", ".cubin"))


def check_destination(folder: Path) -> None:
    real = real_path(folder)
    if os.path.lexists(real) and (not real.is_dir() or any(real.iterdir())):
        raise ProfileError(f"cannot export to {folder}: it exists and is not an empty folder")
    try:
        tempfile.TemporaryFile(dir=real if real.exists() else real.parent).close()
    except OSError as error:
        raise ProfileError(f"cannot export to {folder}: {error.strerror}") from error


def write_bundle(folder: Path, profile: Profile, code: Code) -> None:
    """Fill the folder, or leave it as it was. It is never replaced: a shell may stand in it."""
    real = real_path(folder)
    with contextlib.ExitStack() as undo:
        try:
            if not real.exists():
                real.mkdir()
                undo.callback(shutil.rmtree, real)
            with tempfile.TemporaryDirectory(dir=real) as scratch:
                draft = Path(scratch)
                _export_libraries(code.libraries, draft)
                for source, cubin in code.cubins.items():
                    (draft / _cubin_name(source, profile.arch)).write_bytes(cubin)
                (draft / MANIFEST).write_text(profile.to_json(), encoding="utf-8")
                stop_if_interrupted()
                for file in sorted(draft.iterdir(), key=lambda file: file.name == MANIFEST):
                    undo.callback(file.rename(real / file.name).unlink)
        except OSError as error:
            raise ProfileError(f"cannot export to {folder}: {error.strerror or error}") from error
        undo.pop_all()


def _export_libraries(libraries: Mapping[str, tvm.runtime.Module], folder: Path) -> None:
    """Export them in a child process, because LLVM ends the process when a write fails."""
    reader, writer = os.pipe()

    def export() -> None:
        os.dup2(writer, 2)
        try:
            for name, library in libraries.items():
                with tempfile.TemporaryDirectory(dir=folder) as objects:
                    library.export_library(str(folder / f"{name}.so"), workspace_dir=objects)
        except (OSError, RuntimeError) as error:
            os.write(2, f"{error}\n".encode())
            sys.exit(1)

    child = multiprocessing.get_context("fork").Process(target=export)
    child.start()
    os.close(writer)
    try:
        with open(reader, errors="replace") as messages:
            said = messages.read().splitlines()
        child.join()
    finally:
        child.kill()
        child.join()
    if child.exitcode:
        causes = [line for line in said if re.search(r"error.*: \S", line, re.IGNORECASE)]
        raise OSError((causes or said or [f"exit status {child.exitcode}"])[0])


def read_bundle(folder: Path) -> Profile:
    if not (folder / MANIFEST).is_file():
        raise ProfileError(f"{folder} is not a bundle: it has no {MANIFEST}")
    profile = read_profile(folder / MANIFEST)
    if profile.target not in ("cuda", "llvm"):
        raise ProfileError(f"{folder / MANIFEST} is damaged: its target is missing")
    names = {step.library for k in profile.all_kernels for v in k.variants for step in v.steps}
    for name in sorted(names | {k.reference for k in profile.all_kernels if k.reference}):
        if not re.fullmatch(r"\w+", name) or not (folder / f"{name}.so").is_file():
            raise ProfileError(f"{folder} is incomplete: it has no library {name!r}")
        check_whole(folder / f"{name}.so")
    for cubin in folder.glob("*.cubin"):
        check_whole(cubin)
    return profile


def check_whole(library: Path) -> None:
    """Refuse an ELF file that is cut off, as loading it kills the process.

    Its tables stand at its end.
    """
    header = struct.Struct("<4s28xQQ6xHHHH")
    with library.open("rb") as file:
        start = file.read(header.size).ljust(header.size, b"\xff")
    magic, segments_at, sections_at, segment_size, segments, section_size, sections = header.unpack(
        start
    )
    end = max(segments_at + segments * segment_size, sections_at + sections * section_size)
    if magic != b"\x7fELF" or library.stat().st_size < end:
        raise ProfileError(f"{library} is cut off, or is not compiled code")


def loader(folder: Path, arch: str | None) -> Callable[[str], tvm.runtime.Module]:
    """Return a loader of libraries by name, with the bundle's code for `arch` or else NVRTC's."""

    def stored(source: str) -> bytes | None:
        path = folder / _cubin_name(source, arch)
        return path.read_bytes() if path.is_file() else None

    @cache
    def load(name: str) -> tvm.runtime.Module:
        with nvrtc.compiling_for(str(arch), stored):
            return tvm.runtime.load_module(str(folder.resolve() / f"{name}.so"))

    return load


def _cubin_name(source: str, arch: str | None) -> str:
    return f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.{arch}.cubin"
