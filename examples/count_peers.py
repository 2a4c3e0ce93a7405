"""Counts the rule's machine code beside that of quack and FlashInfer, for an H100. Prints Markdown.

It needs the `cuda` extra and no GPU. A peer that is not installed is named and left out.
"""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import closing
from dataclasses import dataclass

import tvm

from tvm_norm_rule import __version__, explain
from tvm_norm_rule.benchmark import cute
from tvm_norm_rule.benchmark.sweep import row_functions
from tvm_norm_rule.cuda import nvrtc, sass
from tvm_norm_rule.profile.compiling.builder import Builder
from tvm_norm_rule.profile.report.page import Column, Page, Table
from tvm_norm_rule.profile.report.render import markdown
from tvm_norm_rule.rule import NormRule, candidate_plans
from tvm_norm_rule.schedule.registers import resident_blocks

CASES = [
    *(("rms_norm", width) for width in (128, 4096, 4608, 8192, 16384)),
    ("add_rms_norm", 4096),
    ("layer_norm", 4096),
]
# Of one SM. The driver and a reduction add about 1 KB to a block's shared memory.
MOST_BLOCKS, MOST_THREADS, SHARED_BYTES, SHARED_OVERHEAD = 32, 2048, 228 << 10, 1100
NOTES = [
    "Counted from machine code for sm_90, in bfloat16, with dependent launch off. Nothing was run.",
    "Instructions a row: all in the kernel's listing but NOP, for each warp of a row. Those in a "
    "branch that is not taken count too.",
    "Round trips: the most round trips to global memory that a thread makes one after another. "
    "This and the instructions are empty for a kernel that loads in a loop.",
    "In flight: the input rows of as many blocks as registers, threads and shared memory allow on "
    "one SM of an H100. It needs about 30 KB to reach its bandwidth.",
    "The peers' layer_norm has float32 weights, the only type that they take. FlashInfer serve is "
    "the kernel that it picks for few rows of some widths.",
]


@dataclass
class Built:
    name: str
    cubin: bytes
    threads: int
    rows: int  # in a block


def ours(op, width):
    func, _ = row_functions(op, "bfloat16", width)
    with closing(Builder.for_kind("cuda", "sm_90")) as builder:
        target = builder.target
    staged = [plan for plan in candidate_plans(func, target) if "staged" in plan.label]
    for plan in (explain(func, target), *staged[-1:]):
        scheduled = NormRule(plan).apply(func, target).mod
        with nvrtc.compiling_for("sm_90"):
            source = tvm.tirx.build(scheduled, target).imports[0].inspect_source("cuda")
        name = "NormRule" + ", staged candidate" * (plan in staged)
        cubin = nvrtc.compile_cuda(source, "sm_90").cubin
        yield Built(name, cubin, plan.layout.threads, plan.layout.rows_per_block)


def quack(op, width):
    from cutlass import BFloat16
    from quack.rmsnorm import RMSNorm

    compiled, is_layer = cute.compile_quack(op, "bfloat16", width), op == "layer_norm"
    config = RMSNorm(BFloat16, width, is_layer).config
    assert config.cluster_n == 1, "a row over several blocks is not counted here"
    rows = config.num_threads // config.threads_per_row
    yield Built("quack", compiled.__cubin__, config.num_threads, rows)


def flashinfer(op, width):
    import torch
    from cutlass import BFloat16
    from flashinfer.norm.kernels import fused_add_rmsnorm, layernorm, rmsnorm, rmsnorm_serve_sm90

    compiled = cute.compile_flashinfer(op, "bfloat16", width)
    with cute.as_if_on_an_h100():
        if op == "layer_norm":
            kernel = layernorm.LayerNormKernel(BFloat16, width)
        elif op == "rms_norm":
            kernel = rmsnorm.RMSNormKernel(BFloat16, width, sm_version=90)
        else:
            kernel = fused_add_rmsnorm.FusedAddRMSNormKernel(BFloat16, width, sm_version=90)
    assert getattr(kernel, "cluster_n", 1) == 1, "a row over several blocks is not counted here"
    rows = kernel.num_threads // kernel.threads_per_row
    yield Built("FlashInfer", compiled.__cubin__, kernel.num_threads, rows)
    if (op, width) == ("rms_norm", 4608):
        cubin = rmsnorm_serve_sm90._build(width, torch.bfloat16, False).__cubin__
        yield Built("FlashInfer serve", cubin, rmsnorm_serve_sm90._plan(width)[2], 1)


def registers_of(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([sass.disassembler(), file.name], text=True)
    return int(re.search(r"EIATTR_REGCOUNT.*?index@.*?\.word\s+(0x\w+)", text, re.DOTALL)[1], 16)


def counted(op, width, built):
    (code,), registers = sass.kernels_in(built.cubin), registers_of(built.cubin)
    names = [instruction.name for instruction in code if instruction.name != "NOP"]
    trips = sass.round_trips(code)
    row_bytes = built.rows * width * (4 if op == "add_rms_norm" else 2)
    blocks = min(
        resident_blocks(built.threads, registers),
        MOST_THREADS // built.threads,
        SHARED_BYTES // (row_bytes * ("LDGSTS" in names) + SHARED_OVERHEAD),
        MOST_BLOCKS,
    )
    return {
        "case": f"{op} {width}",
        "kernel": built.name,
        "threads": built.threads,
        "rows": built.rows,
        "registers": registers,
        "instructions": trips and round(len(names) * built.threads / 32 / built.rows),
        "barriers": names.count("BAR"),
        "trips": trips,
        "flight": blocks * row_bytes >> 10,
    }


def main():
    if problem := nvrtc.unavailable() or (not sass.disassembler() and sass.MISSING):
        sys.exit(f"error: {problem}")
    makers = [ours, *(make for make in (quack, flashinfer) if make.__name__ in cute.installed())]
    missing = [
        f"Left out, as it is not installed: {package}."
        for module, package in cute.PACKAGES.items()
        if module not in cute.installed()
    ]
    versions = [
        f"tvm_norm_rule {__version__}",
        f"TVM {tvm.__version__}",
        f"NVRTC {nvrtc.version()}",
        *cute.versions(),
    ]
    with tempfile.TemporaryDirectory() as dumps:
        os.environ.update(cute.ENVIRONMENT, CUTE_DSL_KEEP="cubin", CUTE_DSL_DUMP_DIR=dumps)
        rows = [counted(*case, built) for case in CASES for make in makers for built in make(*case)]
    columns = [
        Column("Case", "case"),
        Column("Kernel", "kernel"),
        Column("Threads", "threads", "d"),
        Column("Rows a block", "rows", "d"),
        Column("Registers", "registers", "d"),
        Column("Instructions a row", "instructions", "d"),
        Column("Barriers", "barriers", "d"),
        Column("Round trips", "trips", "d"),
        Column("In flight (KB)", "flight", "d"),
    ]
    notes = ["Command: python examples/count_peers.py", f"Versions: {', '.join(versions)}"]
    table = Table("Counted from compiled code", columns, rows)
    print(markdown(Page("Beside hand-written kernels", notes + NOTES + missing, [table])), end="")


if __name__ == "__main__":
    main()
