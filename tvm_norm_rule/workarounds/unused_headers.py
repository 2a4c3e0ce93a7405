"""Leaves out two headers of libcu++ that TVM includes in all CUDA, and that few kernels use.

Reading them is nine tenths of NVRTC's time on a kernel.
"""

import re

# TVM's call of NVRTC includes <cuda/std/limits> itself. With this guard defined, that is empty.
WITHOUT_LIMITS = "-D_CUDA_STD_LIMITS"
_TYPE_TRAITS = re.compile(r"#include <cuda/std/type_traits>\s+namespace std \{[^}]*\}")


def without_type_traits(source: str) -> str:
    """Blank the include and the names that TVM takes from it. Each line keeps its number."""
    return _TYPE_TRAITS.sub(lambda found: "\n" * found[0].count("\n"), source)
