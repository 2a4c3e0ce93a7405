"""Writes files so that a failed or interrupted run leaves the old one whole."""

import os
import shutil
import tempfile
from pathlib import Path

from ..stored import ProfileError


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises for a loop of links


def check_writable(path: Path) -> None:
    if real_path(path).is_symlink():
        raise ProfileError(f"cannot write {path}: it is a loop of symbolic links")
    if path.is_dir() or (path.exists() and not os.access(path, os.W_OK)):
        raise ProfileError(
            f"cannot write {path}: it is {'a folder' if path.is_dir() else 'read-only'}"
        )
    if not is_stream(path):
        try:
            tempfile.TemporaryFile(dir=real_path(path).parent).close()
        except OSError as error:
            raise ProfileError(f"cannot write {path}: {error.strerror}") from error


def is_stream(path: Path) -> bool:
    """Return whether it must be written to and not replaced, as /dev/stdout or a pipe must."""
    return path.exists() and not path.is_file()


def write_whole(path: Path, data: bytes) -> None:
    try:
        if is_stream(path):
            path.write_bytes(data)
            return
        real = real_path(path)
        with tempfile.TemporaryDirectory(dir=real.parent) as scratch:
            draft = Path(scratch) / real.name
            draft.write_bytes(data)
            if real.exists():
                shutil.copymode(real, draft)
            draft.replace(real)
    except OSError as error:
        raise ProfileError(f"cannot write {path}: {error.strerror}") from error
