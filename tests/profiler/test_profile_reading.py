"""Floors, the comparison of two profiles, and the trace."""

import itertools
import json

import pytest
from support.norms import relax_module
from support.profiling import run, run_json, write_config
from tvm.relax import op

from tvm_norm_rule.profile import format_profile, profile_model
from tvm_norm_rule.profile.records import Argument, Kernel, Profile, Timing, Variant

N = 4096


@pytest.mark.slow
@pytest.mark.parametrize(("card", "gbs", "tflops"), [(None, 3350, 989), ("a100", 2039, 312)])
def test_a_floor_is_the_largest_of_three_bounds_on_the_named_card(card, gbs, tflops, no_gpu):
    def build(a, b, small):
        return op.matmul(a, b), op.exp(a), op.exp(small)

    kinds = {"a": ((N, N), "float16"), "b": ((N, N), "float16"), "small": ((8,), "float16")}
    profile = profile_model(relax_module(build, **kinds), card=card)
    *rows, _ = json.loads(format_profile(profile, "json"))["tables"]["main"]
    assert [(row["bound"], row["floor_ms"]) for row in rows] == [
        ("compute", pytest.approx(2 * N**3 / tflops / 1e9)),
        ("memory", pytest.approx(4 * N**2 / gbs / 1e6)),
        ("launch", pytest.approx(1e-3)),
    ]
    assert f"{gbs} GB/s" in format_profile(profile, "markdown")


@pytest.mark.slow
def test_the_card_follows_the_architecture_and_an_unknown_one_takes_options(
    tmp_path, capsys, no_gpu
):
    model = ("--model", write_config(tmp_path), "--function", "decode")
    assert run_json(capsys, *model, "--arch", "sm_80")["card"]["bandwidth_gbs"] == 2039
    status, out, _ = run(capsys, *model, "--arch", "sm_87")
    assert status == 0 and "Floor" not in out and "give --card or --bandwidth" in out
    own = run_json(
        capsys, *model, "--arch", "sm_87", "--bandwidth", "0.001", "--tflops", "float16=40"
    )
    row = own["tables"]["Decode"][0]
    assert row["floor_ms"] == pytest.approx(row["memory_mib"] * 2**20 / 1e3)


def stored(path, times, measured=True, size=1024):
    def kernel(name, time):
        timing = Timing(time, 0.04, "made up, cold cache") if time and measured else None
        variant = Variant("stock", timing=timing, error=None if time else "it crashed")
        return Kernel(
            "Decode", name, 2, size, [Argument([len(name)], "float16", "input")], [variant]
        )

    kernels = [kernel(*item) for item in times.items()]
    profile = Profile("a model", "cuda", "sm_90", kernels, measured=measured)
    profile.environment = {"measured on": "NVIDIA H100, driver 580"} if measured else {}
    path.write_text(profile.to_json())
    return path


@pytest.mark.parametrize(
    ("times", "limit", "status", "words"),
    [
        ({"norm": 10.3, "matmul": 100}, "5", 0, "within the spread"),
        ({"norm": 12, "matmul": 90}, "5", 1, "Beyond 5%: Decode norm: +20.0%"),
        ({"norm": 12, "matmul": 90}, None, 0, "+20.0"),
        ({"NORM": 12, "matmul": 100}, "5%", 1, "Decode NORM: +20.0%"),
        ({"norm": None, "matmul": 100}, "50", 1, "fails now"),
        ({"norm": 10, "matmul": 100, "another": 20}, "10", 1, "Decode time (us): +18.2%"),
        ({"matmul": 100}, "0", 0, "gone"),
        ({"fused anew": None, "matmul": 100}, "5", 1, "fused anew: fails now"),
    ],
)
def test_two_profiles_are_compared_kernel_by_kernel(times, limit, status, words, tmp_path, capsys):
    files = stored(tmp_path / "old", {"norm": 10, "matmul": 100}), stored(tmp_path / "new", times)
    got, out, _ = run(capsys, "--compare", *files, *(["--max-regression", limit] if limit else []))
    assert got == status and words in out


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"cuda"', '"llvm"', "is for cuda"),
        ('"measured": true', '"measured": false', "only counts and floors"),
        ('"median_us": 10', '"median_us": NaN', "the time of norm is nan"),
        ('"median_us": 10', '"median_us": 0', "the time of norm is 0"),
        ('"timing"', '"lost"', "is unfinished"),
        ("H100", "H200", "on NVIDIA H200"),
        ("cold cache", "warm cache", "with a warm one"),
    ],
)
def test_runs_that_cannot_be_compared_are_not_judged(old, new, words, tmp_path, capsys):
    files = [stored(tmp_path / name, {"norm": 10}) for name in ("old", "new")]
    files[1].write_text(files[1].read_text().replace(old, new))
    status, out, err = run(capsys, "--compare", *files, "--max-regression", 5)
    assert (status, out) == (2, "") and words in err
    status, out, _ = run(capsys, "--compare", *files)
    assert status == 0 and words in " ".join(out.split())


def test_runs_under_two_drivers_are_judged(tmp_path, capsys):
    old, new = stored(tmp_path / "old", {"norm": 10}), stored(tmp_path / "new", {"norm": 12})
    new.write_text(new.read_text().replace("driver 580", "driver 590"))
    status, out, _ = run(capsys, "--compare", old, new, "--max-regression", 5)
    assert status == 1 and "driver 590" in " ".join(out.split())


def test_without_times_what_is_counted_is_compared(tmp_path, capsys):
    old, new = (stored(tmp_path / str(n), {"norm": 1}, measured=False, size=n) for n in (100, 150))
    status, out, _ = run(capsys, "--compare", old, new, "--max-regression", "10")
    assert status == 1 and "+50.0" in out and "(us)" not in out
    assert run(capsys, "--compare", old, new, "--output", new)[0] == 2


def test_a_measured_step_is_traced_in_the_order_that_it_runs(tmp_path, capsys):
    model = ("--model", write_config(tmp_path), "--target", "llvm", "--function", "decode")
    options = ("--bandwidth", "10", "--trace", tmp_path / "trace.json", "--context", 8)
    tables = run_json(capsys, *model, *options)["tables"]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    calls, total = [event for event in events if event["ph"] == "X"], tables["Decode"][-1]
    assert [call["name"] for call in calls[:3]] == ["embed", "rms_norm", "qkv_proj"]
    assert len(calls) == total["count"] and calls[-1]["name"].startswith("lm_head")
    assert all(b["ts"] == pytest.approx(a["ts"] + a["dur"]) for a, b in itertools.pairwise(calls))
    assert calls[-1]["ts"] + calls[-1]["dur"] == pytest.approx(total["total_ms"] * 1e3, rel=0.01)
    for row in tables["Decode: against the computed floors"]:
        assert row["of_floor"] == pytest.approx(100 * row["floor_ms"] / row["time_ms"])


def test_no_trace_is_made_of_floors(tmp_path, capsys, no_gpu):
    status, out, err = run(capsys, "--trace", tmp_path / "trace.json")
    assert (
        (status, out) == (2, "") and "needs measured times" in err and not list(tmp_path.iterdir())
    )
