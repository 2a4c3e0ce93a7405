"""Asserts on what NVRTC makes of the kernels: source that looks vectorized often is not."""

import re

import pytest
from support.cuda import Kernel, cuda_target, scheduled
from support.norms import Spec

LAYER = {"centre": True, "bias": True}


def compiled(spec, arch="sm_90"):
    target = cuda_target(arch)
    return Kernel(scheduled(spec.func(), target), target).compile()


@pytest.mark.parametrize(
    ("spec", "barriers"),
    [
        (Spec((1, "n", 4096)), 1),
        (Spec((1, 1, 4096), **LAYER), 2),
        (Spec((1, "n", 7, 80), "bfloat16"), 0),
        (Spec(("n", 128)), 0),
        (Spec(("n", 256), "float32", **LAYER), 0),
        (Spec(("n", 768), residual=True, **LAYER), 0),
        (Spec(("n", 2880), "bfloat16", weight="float32", residual=True), 1),
        (Spec(("n", 16384), residual=True, **LAYER), 2),
        (Spec(("n", 24576)), 1),
        (Spec(("n", 40960)), 1),
    ],
    ids=lambda value: str(getattr(value, "shape", value)),
)
def test_wide_accesses_few_barriers_and_no_spills(spec, barriers):
    code = compiled(spec)
    counts = code.counts
    assert set(code.accesses) == {16}
    assert (counts.launches, counts.barriers, counts.spill_bytes) == (1, barriers, 0)
    assert counts.threads >= 64
    if spec.shape[-1] <= 4096:
        assert code.ptx.rindex("ld.global") < code.ptx.index("shfl.")


def test_fp8_is_stored_eight_at_a_time():
    assert set(compiled(Spec(("n", 4096), "bfloat16", then="float8_e4m3fn")).accesses) == {8, 16}


def test_a_width_of_4100_takes_eight_bytes():
    assert set(compiled(Spec(("n", 4100))).accesses) == {8}


def test_root_and_division_are_done_once_a_row():
    ptx = compiled(Spec(("n", 4096), divide=True)).ptx
    assert len(re.findall(r"\b(?:div|rcp|r?sqrt)\.", ptx)) <= 3


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_89", "sm_100", "sm_120"])
@pytest.mark.parametrize(
    "spec",
    [Spec(("n", 16384), residual=True), Spec(("n", 16384), then="gelu", **LAYER)],
    ids=["residual", "wide layer"],
)
@pytest.mark.slow
def test_no_spills_on_other_architectures(spec, arch):
    counts = compiled(spec, arch).counts
    assert (counts.spill_bytes, counts.access_bytes) == (0, 16)


@pytest.mark.parametrize(("arch", "then"), [("sm_75", None), ("sm_80", "float8_e4m3fn")])
def test_types_that_the_architecture_lacks_still_compile(arch, then):
    assert compiled(Spec(("n", 4096), "bfloat16", then=then), arch).counts.spill_bytes == 0
