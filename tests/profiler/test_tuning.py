"""From `--tune` to a build. The stand-in has no times, so the tests give their own."""

import json
from functools import partial

import pytest
import tvm
from support.cuda import ARCH, TARGET, Model, cuda_target
from support.profiling import run, run_in, run_json, runtime_only
from support.views import Graph

import tvm_norm_rule
from tvm_norm_rule import NormRule, explain_module, get_pipeline
from tvm_norm_rule.mlc import MlcError
from tvm_norm_rule.mlc.settings import Settings, split_opt
from tvm_norm_rule.plan_file import (
    Entry,
    PlanFile,
    Time,
    TimedKernel,
    TunedNorms,
    read_plan_file,
)
from tvm_norm_rule.profile.records import RULE_PDL, Timing
from tvm_norm_rule.profile.run import measure
from tvm_norm_rule.profile.run.isolation import IsolatedBench
from tvm_norm_rule.schedule.request import Request

NORMS = TunedNorms("rms_norm", 2048, False, "float16")
DEFAULT, WINNER = "64x1 early", "256x1 early"


def timed(calls=1, spread=0.0, **times):
    found = {label: us and Time(us, spread) for label, us in times.items()}
    return TimedKernel("a kernel", "", calls, "default", found)


@pytest.mark.parametrize(
    ("kernels", "winner"),
    [
        ([timed(default=10, a=9, b=8)], "b"),
        ([timed(default=10, a=9.9)], None),
        ([timed(default=10, a=9, spread=0.06)], None),
        ([timed(default=10, a=9, spread=0.04)], "a"),
        ([timed(default=100, a=50), timed(default=2, a=3)], None),
        ([timed(default=10, a=5, b=8), timed(default=10, b=8)], "b"),
        ([timed(calls=9, default=10, a=8, b=10), timed(default=10, a=10, b=2)], "a"),
        ([timed(default=None, a=None)], None),
        ([timed(a=5)], None),
    ],
    ids=[
        "the fastest",
        "too small a gain",
        "within the spread",
        "beyond the spread",
        "it slows one kernel",
        "it is wrong for one kernel",
        "by calls",
        "no times",
        "the default failed",
    ],
)
def test_the_default_stays_unless_another_wins_beyond_the_noise(kernels, winner):
    assert Entry(NORMS, kernels=kernels).winner() == winner


def plan_file(folder, arch=ARCH, label=WINNER):
    path = folder / "plans.json"
    path.write_text(PlanFile("a GPU", arch, "0.2.0", [Entry(NORMS, label)]).to_json())
    return path


def norms_of_two_types(g):
    return [g.input(g.n, 2048).norm(), g.input(2, g.n, 2048, dtype="float32").norm()]


def test_a_plan_file_changes_the_kernels_that_it_names_and_says_so(tmp_path):
    graph, path = Graph(norms_of_two_types), plan_file(tmp_path)
    source = graph.check(Model(graph.mod, partial(get_pipeline, plan=str(path)))).source
    assert (
        "__launch_bounds__(256" in source and "__launch_bounds__(256" not in Model(graph.mod).source
    )

    built = tvm_norm_rule.compile(graph.mod, TARGET, plan=path)
    for plans in (explain_module(built, TARGET), explain_module(graph.mod, TARGET, plan=path)):
        found = {plan.dtype: (plan.label, plan.source) for plan in plans.values()}
        assert found == {"float16": (WINNER, str(path)), "float32": ("128x1 early", None)}
        assert sum(f"as tuned in {path}" in str(plan) for plan in plans.values()) == 1


def test_a_row_has_the_same_bits_in_any_batch(tmp_path):
    pipeline = partial(get_pipeline, plan=plan_file(tmp_path))
    many, one = (Graph(lambda g, rows=rows: g.input(rows, 2048).norm()) for rows in (40, 1))
    x, *weights = many.arguments
    (together,), (alone,) = (
        Model(many.mod, pipeline).run(x, *weights),
        Model(one.mod, pipeline).run(x[7:8], *weights),
    )
    assert together[7].tobytes() == alone.tobytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_may_be_saved_by_any_editor(tmp_path, encoding):
    path = plan_file(tmp_path)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert [request.label for request in NormRule(path).requests] == [WINNER]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda text: text[:40], "is not valid JSON"),
        (lambda text: "{}", "is not a plan file"),
        (lambda text: text.replace('version": 1', 'version": 2'), "upgrade tvm_norm_rule"),
        (lambda text: text.replace("2048", '"wide"'), "is damaged: found 'wide'"),
        (lambda text: text.replace('"gpu"', '"card"'), "is damaged: .*gpu"),
        (lambda text: text.replace(WINNER, "fast"), "is damaged: 'fast' names no plan"),
        (lambda text: text.replace(ARCH, "sm_70"), f"tuned on sm_70, .* nothing about {ARCH}"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, edit, words):
    path = plan_file(tmp_path)
    path.write_text(edit(path.read_text()))
    with pytest.raises(ValueError, match=f"plans.json .*{words}"):
        get_pipeline(TARGET, plan=path)


def test_mlc_llms_opt_takes_the_file_also_into_another_process(tmp_path):
    path = plan_file(tmp_path, "sm_90")
    settings, rest = split_opt(f"norm_rule=1;norm_plan={path};O0", Settings())
    sent = [Request.from_json(request.to_json()) for request in settings.all_requests()]
    assert rest == "O0" and tuple(sent) == NormRule(path).requests
    with pytest.raises(ValueError, match="tuned on sm_90"):
        NormRule(sent).check_target(cuda_target("sm_80"))
    with pytest.raises(MlcError, match="add norm_rule=1"):
        split_opt(f"norm_plan={path}", Settings())[0].check()
    with pytest.raises(MlcError, match="cannot read"):
        split_opt("norm_rule=1;norm_plan=missing.json", Settings())[0].check()


def saved(folder, name, build):
    (folder / name).write_text(tvm.ir.save_json(Graph(build).mod))
    return folder / name


def test_without_a_gpu_it_refuses_and_writes_nothing(tmp_path, capsys, no_gpu):
    status, _, err = run(capsys, "--tune", tmp_path / "plans.json")
    assert status == 2 and "--tune needs a GPU" in err and not list(tmp_path.iterdir())


def test_the_profiler_takes_the_file(tmp_path, capsys, no_gpu):
    model = saved(tmp_path, "model.json", lambda g: g.input(3, 2048).norm())
    (kernel,) = run_json(capsys, "--model", model, "--plan", plan_file(tmp_path, "sm_90"))[
        "kernels"
    ]
    assert kernel["grid"]["threads"] == 256 and "as tuned in" in kernel["plan"]


@pytest.fixture
def given_times(monkeypatch):
    """Each variant runs and is checked, and then gets a time. Returns the kernels so far."""
    kernels = []
    execute, describe = IsolatedBench.run, measure.describe_run

    def with_times(bench, kernel):
        if "stop" in kernels and len(kernels) > 1:
            raise KeyboardInterrupt
        execute(bench, kernel)
        for variant in (variant for variant in kernel.variants if not variant.error):
            is_faster = variant.name.endswith(WINNER) or variant.name == RULE_PDL
            variant.timing = Timing(8 if is_faster else 10, 0.01, "given")
        kernels.append(kernel.name)

    def as_measured(profile, *args):
        describe(profile, *args)
        profile.measured = True

    monkeypatch.setattr(IsolatedBench, "run", with_times)
    monkeypatch.setattr(measure, "describe_run", as_measured)
    return kernels


def two_widths(g):
    return [g.input(2, 2048).norm(), g.input(3, 256).norm(True)]


@pytest.mark.slow
@pytest.mark.standin
def test_tuning_chooses_adds_a_second_model_and_survives_an_interrupt(
    tmp_path, capsys, given_times
):
    path = tmp_path / "plans.json"
    first = saved(tmp_path, "first.json", lambda g: (g.input(1, 2048) + g.input(1, 2048)).norm())
    status, out, err = run(capsys, "--model", first, "--tune", path)
    assert status == 0 and "timed 2/2" in err
    (row,) = [line for line in out.splitlines() if DEFAULT in line]
    assert WINNER in row and row.split()[-3:] == ["10.00", "8.00", "-20.0"]
    assert "dependent_launch=True" in out
    plans = read_plan_file(path)
    assert [(entry.norms, entry.plan) for entry in plans.entries] == [(NORMS, WINNER)]
    assert [(s.usual.median_us, s.dependent_launch.median_us) for s in plans.steps] == [(10, 8)]

    second = saved(tmp_path, "second.json", two_widths)
    given_times[:] = ["stop"]
    assert run(capsys, "--model", second, "--tune", path)[0] == 130
    (entry,) = read_plan_file(path).entries
    assert entry.plan == WINNER and len(entry.kernels) == 2

    given_times.clear()
    assert run(capsys, "--model", second, "--tune", path)[0] == 0
    found = [(each.plan, len(each.kernels)) for each in read_plan_file(path).entries]
    assert found == [(WINNER, 2), (None, 1)]

    path.write_text(path.read_text().replace("Stand-in", "RTX"))
    before = path.read_text()
    status, _, err = run(capsys, "--model", second, "--tune", path)
    assert status == 2 and "has times from a RTX" in err and path.read_text() == before


@pytest.mark.slow
@pytest.mark.standin
def test_a_bundle_is_tuned_without_the_compiler_and_no_time_is_made_up(tmp_path, capsys):
    model, bundle = saved(tmp_path, "model.json", two_widths), tmp_path / "bundle"
    assert run(capsys, "--model", model, "--candidates", "--export", bundle)[0] == 0
    (tmp_path / "site").mkdir()
    site, path = runtime_only(tmp_path / "site"), tmp_path / "plans.json"
    done = run_in(site, "--replay", bundle, "--tune", path)
    assert done.returncode == 0, done.stderr
    plans = read_plan_file(path)
    assert "Nothing was timed" in done.stdout and not plans.has_times
    assert [entry.plan for entry in plans.entries] == [None, None]
    assert {DEFAULT, WINNER} < set(plans.entries[0].kernels[0].times)

    # A candidate that computes something else is named, and gets no place among the times.
    manifest = json.loads((bundle / "manifest.json").read_text())
    (wrong,) = [v for v in manifest["kernels"][0]["variants"] if v["name"].endswith(WINNER)]
    wrong["steps"] = []
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    assert run(capsys, "--replay", bundle, "--tune", path)[0] == 1
    (kernel,) = read_plan_file(path).entries[0].kernels
    assert WINNER not in kernel.times and "WrongResult" in kernel.failed[WINNER]
