"""What both importers do to the module that they have made."""

import tvm

from ..codegen import build_hooks
from .algebra import with_zeros_in_memory
from .empty_sums import with_empty_sums
from .half_sums import widen_sums
from .kernels import IMPORTED_ATTRIBUTE
from .ordering import with_ordered_extremes


def finish_import(mod: tvm.IRModule) -> tvm.IRModule:
    """Have the module compute as its framework does, in any of TVM's pipelines."""
    build_hooks.install()
    mod = with_ordered_extremes(widen_sums(with_empty_sums(mod), also_products=True))
    return with_zeros_in_memory(mod).with_attr(IMPORTED_ATTRIBUTE, True)
