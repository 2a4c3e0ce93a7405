"""FuseNorms: makes one PrimFunc of each norm in a Relax graph."""

import logging

import tvm
from tvm import relax

from .cores import find_cores, may_hold_norms
from .graph import read_graph, write_block
from .outline import Outliner
from .prepare import expand_bfloat16, simplify
from .regions import RegionGrower
from .stock import StockFusion, map_dataflow_blocks

logger = logging.getLogger("tvm_norm_rule")


@tvm.transform.module_pass(opt_level=0, name="FuseNorms")
class FuseNorms:
    """Groups each rms or layer norm, with its casts and all its outputs, into one PrimFunc.

    Run it before `LegalizeOps`, and schedule with `NormRule`. The PrimFunc is made of the model's
    own operations, so types and roundings stay as they are. The kernel count never rises.
    """

    def transform_module(self, mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        mod = expand_bfloat16(mod)
        # One rewrite can change what its neighbours gain, and a second run must find nothing.
        while (fused := _fuse_once(mod)) is not None:
            mod = fused
        return mod


def _fuse_once(mod: tvm.IRModule) -> tvm.IRModule | None:
    names = [name for name, func in mod.functions_items() if may_hold_norms(func)]
    if not names:
        return None
    simple = simplify(mod)
    stock = StockFusion(simple)
    builder = relax.BlockBuilder(mod)
    outliner = Outliner(builder)
    changed = False
    for name in names:
        if (func := _fuse_function(name.name_hint, simple[name], stock, outliner)) is not None:
            builder.update_func(name, func)
            changed = True
    return builder.get() if changed else None


def _fuse_function(
    name: str, func: relax.Function, stock: StockFusion, outliner: Outliner
) -> relax.Function | None:
    rewrites = 0

    def fuse_block(block: relax.DataflowBlock) -> relax.DataflowBlock:
        nonlocal rewrites
        nodes = read_graph(block, stock)
        cores = find_cores(nodes)
        grower = RegionGrower(cores)
        for core in cores:
            for region in grower.candidates(core):
                if kind := outliner.outline(region):
                    grower.accept(region)
                    rewrites += 1
                    logger.info("FuseNorms: in %s, %s become one %s kernel", name, region, kind)
                    break
        return write_block(nodes)

    fused = map_dataflow_blocks(func, fuse_block)
    return relax.analysis.remove_all_unused(fused) if rewrites else None
