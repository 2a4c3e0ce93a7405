"""The plans that only a timing can decide between, and applying the one that wins."""

from dataclasses import replace
from functools import partial

import pytest
from support.cuda import TARGET, Kernel, KernelFault, Model, cuda_target, scheduled
from support.graphs import launches, lower
from support.norms import Spec
from support.views import Graph, concat

from tvm_norm_rule import FuseNorms, NormRule, explain, explain_module, get_pipeline
from tvm_norm_rule.rule import candidate_plans

LAYER = {"centre": True, "bias": True}


def tuned(spec, label, target=TARGET):
    return scheduled(spec.func(), target, plan=explain(spec.func(), target).tuned(label))


def labels(spec, arch="sm_90"):
    return [plan.label for plan in candidate_plans(spec.func(), cuda_target(arch))]


@pytest.mark.parametrize(
    ("spec", "arch", "staged"),
    [
        (Spec(("n", 8192)), "sm_90", ["128x1 staged", "64x1 staged"]),
        (Spec(("n", 16384), residual=True), "sm_80", ["256x1 staged", "128x1 staged"]),
        (Spec(("n", 4096)), "sm_90", []),
        (Spec(("n", 8192)), "sm_75", []),
        (Spec(("n", 8196)), "sm_90", []),
        (Spec(("n", 65536)), "sm_90", []),
        (Spec(("n", "h")), "sm_90", []),
    ],
    ids=lambda value: str(getattr(value, "shape", value)),
)
def test_staging_is_offered_for_wide_aligned_rows_that_fit(spec, arch, staged):
    default, *others = labels(spec, arch)
    assert [label for label in others if "staged" in label] == staged
    assert f"{default} streaming" in others and default.endswith(("early", "late"))


@pytest.mark.parametrize("width", [128, 8192])
def test_each_label_gives_the_plan_that_it_names(width):
    spec = Spec(("n", width), **LAYER)
    plans = candidate_plans(spec.func(), TARGET)
    assert len({plan.label for plan in plans}) == len(plans)
    assert [explain(tuned(spec, plan.label), TARGET) for plan in plans] == plans


@pytest.mark.standin
@pytest.mark.parametrize(
    ("spec", "label"),
    [
        (Spec(("n", 16384), residual=True, **LAYER), "128x1 staged"),
        (Spec(("n", 8200), "float32", stats=True), "96x1 staged streaming"),
        (Spec(("n", 24568), **LAYER), "256x1 staged"),
    ],
    ids=["64 KB", "ragged", "just under 48 KB"],
)
def test_a_staged_row_is_right_and_read_once(spec, label):
    kernel = Kernel(tuned(spec, label))
    spec.check(kernel)
    assert kernel.traffic[0] == (spec.random_inputs()["x"].nbytes, 0)
    (code,) = kernel.compile().kernels
    assert "LDGSTS" in {i.name for i in code} and not kernel.compile().counts.spill_bytes


@pytest.mark.standin
def test_the_stand_in_lands_a_copy_only_when_it_is_waited_for():
    spec = Spec(("n", 8192))
    func = tuned(spec, "128x1 staged")
    with pytest.raises(AssertionError, match=r"(?i)nan"):
        spec.check(Kernel(func, edit=lambda source: source.replace("cp.async.wait_all;", "")))
    with pytest.raises(KernelFault, match="misaligned"):
        spec.check(Kernel(func, edit=lambda source: source.replace("[%1]", "[%1+8]")))


@pytest.mark.parametrize(
    ("spec", "hinted_loads"),
    [
        (Spec(("n", 4096), residual=True), 8),
        (Spec(("n", 768), "bfloat16", then="float8_e4m3fn"), 3),
        (Spec(("n", 32768)), 8),
    ],
    ids=["residual", "fp8", "packed"],
)
def test_hints_are_on_the_last_use_of_rows_and_change_no_bit(spec, hinted_loads):
    kernel = Kernel(tuned(spec, f"{explain(spec.func(), TARGET).label} streaming"))
    inputs, ptx = spec.random_inputs(), kernel.compile().ptx
    got, want = ([a.tobytes() for a in spec.run(inputs, each)] for each in (kernel, None))
    assert got == want and ptx.count("st.global.cs") == ptx.count("st.global")
    # Once for each of a thread's vectors, and once where the function is defined.
    assert kernel.source.count("load_streaming_16(") == hinted_loads + 1
    assert "ld.global.cs" in ptx and "ld.global.nc" in ptx


def test_get_pipeline_applies_each_plan_to_the_norms_of_its_width():
    graph = Graph(lambda g: [g.input(g.n, heads, 1024 * heads).norm() for heads in (1, 2, 3)])
    found = {plan.width: plan for plan in explain_module(graph.mod, TARGET).values()}
    plans = [found[1024].tuned("256x1 late"), found[2048].tuned("512x1 early streaming")]
    source = graph.check(Model(graph.mod, partial(get_pipeline, plan=plans))).source
    assert all(f"__launch_bounds__({threads}" in source for threads in (256, 512, 96))


@pytest.mark.parametrize("label", ["default", "256x1", "256x1 early staged", "-1x1 late"])
def test_a_label_that_names_no_plan_is_refused(label):
    with pytest.raises(ValueError, match="names no plan; it must read like '256x1 early'"):
        explain(Spec(("n", 64)).func(), TARGET).tuned(label)


def test_a_plan_that_cannot_be_had_is_refused_or_reported():
    with pytest.raises(ValueError, match="cannot have 1 rows of 100 threads"):
        tuned(Spec(("n", 4096)), "100x1 early")
    with pytest.warns(UserWarning, match="uses '128x1 late' in place of '128x1 staged'"):
        tuned(Spec(("n", 4096)), "128x1 staged")
    with pytest.raises(TypeError, match="takes a Plan"):
        NormRule("128x1 early")


def test_a_request_prints_only_what_it_asks_for_and_the_applied_plan_the_rest():
    func = Spec(("n", 4096)).func()
    request = explain(func, TARGET).tuned("256x1 late")
    assert str(request) == "rms_norm of width 4096: a request for 256x1 late"
    assert "256 threads, 2 x 8 elements" in str(explain(scheduled(func, plan=request), TARGET))


def test_a_plan_that_asks_for_dependent_launch_gets_a_warning():
    plan = replace(explain(Spec(("n", 64)).func(), TARGET), dependent_launch=True)
    with pytest.warns(UserWarning, match="pass dependent_launch=True"):
        NormRule(plan)


def test_a_plan_is_not_applied_to_another_kind_or_layout_of_its_width():
    def with_plan(func):
        return explain(scheduled(func, plan=plan), TARGET)

    rms = Spec(("n", 1024)).func()
    plan = explain(rms, TARGET).tuned("64x1 late")
    across = Graph(lambda g: g.input(2, 1024, 64).standard(axes=[1]))
    assert with_plan(rms).label == plan.label
    for func in (Spec(("n", 1024), **LAYER).func(), *launches(lower(FuseNorms()(across.mod)))):
        assert with_plan(func) == explain(func, TARGET)


def test_a_row_that_is_joined_from_two_tensors_is_not_staged():
    """A copy to shared memory has no guard, and would read past the end of each."""
    graph = Graph(lambda g: concat([g.input(g.n, 4096), g.input(g.n, 4096)], 1).norm())
    (plan,) = explain_module(graph.mod, TARGET).values()
    with pytest.warns(UserWarning, match="in place of '128x1 staged'"):
        graph.check(Model(graph.mod, partial(get_pipeline, plan=plan.tuned("128x1 staged"))))
