"""A folder of compiled kernels and a manifest, to measure on a machine without the compiler."""

import hashlib
import re
import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

import tvm

from .. import nvrtc
from .records import Profile, ProfileError, read_profile

MANIFEST = "manifest.json"


def check_destination(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ProfileError(f"cannot export to {folder}: it exists and is not an empty folder")
    try:
        tempfile.TemporaryDirectory(dir=folder.resolve().parent).cleanup()
    except OSError as error:
        raise ProfileError(f"cannot export to {folder}: {error.strerror}") from error


def write_bundle(
    folder: Path,
    profile: Profile,
    libraries: Mapping[str, tvm.runtime.Module],
    cubins: Mapping[str, bytes],
) -> None:
    """The folder appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=folder.resolve().parent) as scratch:
        draft = Path(scratch) / "bundle"
        draft.mkdir()
        for name, library in libraries.items():
            library.export_library(str(draft / f"{name}.so"))
        for source, cubin in cubins.items():
            (draft / _cubin_name(source, profile.arch)).write_bytes(cubin)
        (draft / MANIFEST).write_text(profile.to_json(), encoding="utf-8")
        draft.replace(folder.resolve())


def read_bundle(folder: Path) -> Profile:
    if not (folder / MANIFEST).is_file():
        raise ProfileError(f"{folder} is not a bundle: it has no {MANIFEST}")
    profile = read_profile(folder / MANIFEST)
    if profile.target not in ("cuda", "llvm") or not all(k.variants for k in profile.kernels):
        raise ProfileError(
            f"{folder / MANIFEST} is damaged: its target or a kernel's variants are missing"
        )
    names = {step.library for k in profile.kernels for v in k.variants for step in v.steps}
    for name in sorted(names | {k.reference for k in profile.kernels if k.reference}):
        if not re.fullmatch(r"\w+", name) or not (folder / f"{name}.so").is_file():
            raise ProfileError(f"{folder} is incomplete: it has no library {name!r}")
    return profile


def loader(folder: Path, arch: str | None) -> Callable[[str], tvm.runtime.Module]:
    """Loads libraries by name, with the bundle's machine code for `arch` or else NVRTC's."""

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
