"""FuseNorms: makes one PrimFunc of each norm in a Relax graph."""

import logging
from dataclasses import dataclass
from functools import partial

import tvm
from tvm import relax

from ..compat import WHOLE_NORMS
from ..frontend.whole_norms import inline_whole_norms
from ..ir.refusal import Cause, Refusal
from .blocks import arrange_blocks, isolate_writes
from .cost import added_launches
from .graph import RESHAPES, Region, read_graph, write_block
from .items import behind_aliases, endangered_items
from .left_norms import LeftNorm
from .outline import Outliner
from .prepare import fix_operators, has_whole_norm, simplify
from .regions import Regions
from .seeds import Seed, find_seeds, may_hold_norms
from .stock import StockFusion, map_dataflow_blocks

logger = logging.getLogger("tvm_norm_rule")


@tvm.transform.module_pass(opt_level=0, name="FuseNorms")
class FuseNorms:
    """Groups each norm, with the views and element-wise work around it, into one PrimFunc.

    Run it before `LegalizeOps`, and schedule with `NormRule`. The PrimFunc is made of the model's
    own operations, so types and roundings stay as they are. A function without a norm is
    left as it is.
    """

    def transform_module(self, mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        return fuse_norms(mod).mod


@dataclass(frozen=True)
class Fusion:
    mod: tvm.IRModule
    left: list[LeftNorm]


def fuse_norms(original: tvm.IRModule) -> Fusion:
    """Do what FuseNorms does, and also return the norms that stay in pieces."""
    mod = arrange_blocks(fix_operators(inline_whole_norms(original)))
    with_norms = {name for name, f in original.functions_items() if has_whole_norm(f, original)}
    # One rewrite can change what its neighbours gain, and a second FuseNorms must find nothing.
    while True:
        this_round = _Round(mod)
        with_norms |= this_round.functions_with_seeds
        mod = this_round.mod
        if not this_round.rewrites:
            break
    mod = isolate_writes(mod)
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function) and name not in with_norms:
            mod[name] = original[name]
    return Fusion(mod, this_round.left)


class _Round:
    """Tries each norm of a module once. Its attributes are the result."""

    def __init__(self, mod: tvm.IRModule) -> None:
        self.mod = mod
        self.rewrites = 0
        self._aliases = 0
        self.functions_with_seeds: set[tvm.ir.GlobalVar] = set()
        self.left: list[LeftNorm] = []
        names = [name for name, func in mod.functions_items() if may_hold_norms(func)]
        if names:
            self._fuse_functions(names)

    def _fuse_functions(self, names: list[tvm.ir.GlobalVar]) -> None:
        simple = simplify(self.mod)
        builder = relax.BlockBuilder(self.mod)
        self._stock = StockFusion(simple)
        self._outliner = Outliner(builder)
        for name in names:
            earlier = self.rewrites + self._aliases
            fused = map_dataflow_blocks(simple[name], partial(self._fuse_block, name))
            if self.rewrites + self._aliases > earlier:
                builder.update_func(name, relax.analysis.remove_all_unused(fused))
        self.mod = builder.get()

    def _fuse_block(
        self, name: tvm.ir.GlobalVar, block: relax.DataflowBlock
    ) -> relax.DataflowBlock:
        nodes = read_graph(block, self._stock)
        seeds = find_seeds(nodes)
        if not all(seed.is_write for seed in seeds):
            self.functions_with_seeds.add(name)
        regions = Regions(nodes, seeds)
        for seed in seeds:
            if seed.root.is_gone:  # an earlier norm's kernel has taken it in
                continue
            region = _best_region(seed, regions, self._outliner)
            if isinstance(region, Refusal):
                # An operator is never in pieces, and neither a write nor a scale is a norm.
                if not (seed.root.op in WHOLE_NORMS or seed.is_write or seed.is_tensor_scale):
                    self.left.append(LeftNorm(name, seed.root.binding.var, region))
            elif region is not seed.stock_kernel:
                kind = self._outliner.outline(region)
                logger.info(
                    "FuseNorms: in %s, %s become one %s kernel", name.name_hint, region, kind
                )
                regions.accept(region)
                self.rewrites += 1
        items = endangered_items(nodes)
        self._aliases += len(items)
        return behind_aliases(write_block(nodes), items)


def _best_region(seed: Seed, regions: Regions, outliner: Outliner) -> Region | Refusal:
    """Return the largest region around the seed that NormRule takes, and that adds no launch.

    For a whole operator, that may be the kernel which TVM's own fusion makes of it anyway.
    """
    obstacle = regions.obstacle(seed)
    if obstacle is not None:
        return obstacle
    stock_kernel = seed.stock_kernel
    refusal = Refusal("joining its steps would add a kernel launch elsewhere", Cause.ADDS_LAUNCH)
    for region in regions.candidates(seed):
        adds_launch = added_launches(region) > 0
        if seed.is_write:
            if added_launches(region) >= 0:
                continue
        elif stock_kernel is None:
            if adds_launch:
                continue
        else:
            work = {node for node in region.nodes if node.op not in RESHAPES}
            gains_nothing = work <= stock_kernel.members
            # A whole operator is worth a launch only if the rule declines TVM's kernel of it.
            if (gains_nothing or adds_launch) and outliner.refusal_of(stock_kernel) is None:
                if gains_nothing:
                    return stock_kernel
                continue
        declined = outliner.refusal_of(region)
        if declined is None:
            return region
        refusal = declined
    return refusal
