"""Links the kernels of quack and FlashInfer into one library, as their compiler is too large."""

import subprocess
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from ..benchmark import cute
from ..benchmark.cases import ROW_OPS
from ..benchmark.prebuilt import function_name, versions_file
from ..patching import with_environment
from ..profile.records import FLASHINFER, FLASHINFER_PDL, QUACK, Case
from ..stored import ProfileError

_RUNTIME = "nvidia_cutlass_dsl/cu13/lib/libcuda_dialect_runtime_static.a"


def check_linkable() -> None:
    """Refuse at once, and not after the peers' kernels have been compiled."""
    if not _runtime().is_file():
        raise ProfileError(
            "quack and FlashInfer are linked with their compiler's runtime for CUDA 13, which "
            "neither installs: pip install 'nvidia-cutlass-dsl[cu13]'"
        )


def _runtime() -> Path:
    """Return where the static library is, if it is installed."""
    installed = metadata.distributions(name="nvidia-cutlass-dsl")
    return next((Path(str(each.locate_file(_RUNTIME))) for each in installed), Path())


def export_cute_library(path: Path, cases: list[Case]) -> None:
    """Write the installed peers' kernels for `cases` to `path`, and their versions beside it."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    kinds = dict.fromkeys((case.op, case.dtype, case.width) for case in cases if case.op in ROW_OPS)
    with tempfile.TemporaryDirectory() as folder, with_environment(**cute.ENVIRONMENT):
        for kind in kinds:
            for peer, compiled in _kernels(*kind):
                name = function_name(peer, *kind)
                compiled.export_to_c(object_file_path=f"{folder}/{name}.o", function_name=name)
        inputs = [*Path(folder).glob("*.o"), _runtime(), load_nvidia_dynamic_lib("cudart").abs_path]
        subprocess.run(["g++", "-shared", "-o", str(path), *map(str, inputs)], check=True)
    versions_file(path).write_text(", ".join(cute.versions()), encoding="utf-8")


def _kernels(op: str, dtype: str, width: int) -> Iterator[tuple[str, Any]]:
    if "quack" in cute.installed():
        yield QUACK, cute.compile_quack(op, dtype, width)
    if "flashinfer" in cute.installed():
        yield FLASHINFER, cute.compile_flashinfer(op, dtype, width)
        yield FLASHINFER_PDL, cute.compile_flashinfer(op, dtype, width, dependent_launch=True)
