"""The command line: formats, files, bad input, and failures that must not lose the rest."""

import contextlib
import csv
import io
import json
import signal
from pathlib import Path

import pytest
from support.profiling import run, run_json, write_config

from tvm_norm_rule.cuda import nvrtc
from tvm_norm_rule.profile import format_profile, read_profile
from tvm_norm_rule.profile.compiling import builder as build
from tvm_norm_rule.profile.records import CANDIDATE, Kernel, Profile, Timing, Variant
from tvm_norm_rule.profile.run.bench import Bench

SMALL_SWEEP = ("--norms", "--widths", 64, "--rows", 1, 20, "--dtypes", "float16")
SMALL_SWEEP += ("--ops", "rms_norm", "layer_norm", "add_rms_norm")


def timed(name, microseconds):
    return Variant(name, timing=Timing(microseconds, 0.01, "a made-up clock"))


def test_the_measured_tables_have_the_columns_and_fit_a_terminal(tmp_path, capsys):
    plot = tmp_path / "plot.png"
    status, out, err = run(
        capsys, "--model", write_config(tmp_path), "--target", "llvm", "--plot", plot
    )
    assert status == 0 and "timed 1/" in err
    headings = [
        "Name",
        "Time (ms)",
        "Count",
        "Total time (ms)",
        "Pct (%)",
        "Memory (MiB)",
        "Bandwidth (GB/s)",
    ]
    lines = out.splitlines()
    for phase in ("Prefill", "Decode"):
        assert [
            word.strip() for word in lines[lines.index(phase) + 1].split("  ") if word
        ] == headings
    assert "Prefill: grids" in lines and max(map(len, lines)) <= 100
    assert "Time: stock" in lines[lines.index("A step, stock against ours") + 1]
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_without_a_gpu_or_nvrtc_no_time_is_printed(tmp_path, capsys, monkeypatch, no_gpu):
    monkeypatch.setattr(
        nvrtc, "unavailable", lambda: f"NVRTC is not installed; {nvrtc.INSTALL_HINT}"
    )
    status, out, _ = run(capsys, "--model", write_config(tmp_path), "--prefill", 2)
    assert status == 0
    assert "Nothing was timed: there is no NVIDIA driver" in out and "pip install" in out
    assert "floors are computed" in " ".join(out.split()) and "Time" not in out


@pytest.mark.slow
def test_the_sweep_counts_the_code_of_each_schedule(capsys, no_gpu):
    options = (
        "--norms",
        "--ops",
        "add_rms_norm",
        "--widths",
        4096,
        "--rows",
        1,
        "--dtypes",
        "float16",
    )
    (kernel,) = run_json(capsys, *options, "--peers", "--candidates", "--arch", "sm_80")["kernels"]
    code = {variant["name"]: variant["code"] for variant in kernel["variants"]}
    assert [code[name]["launches"] for name in ("NormRule", "stock", "dl.RMSNorm")] == [1, 2, 2]
    assert {counts["threads"] for name, counts in code.items() if name.startswith(CANDIDATE)} == {
        64,
        128,
        256,
        512,
    }


def test_users_text_stays_text():
    name = '=cmd|"x"\x1b[2J\n*a*<b>'
    profile = Profile(
        "@title",
        "llvm",
        None,
        [Kernel("-step", name, 1, 8, [], [timed("stock", 1)])],
        measured=True,
    )
    row = next(csv.DictReader(io.StringIO(format_profile(profile, "csv"))))
    assert (row["Table"], row["Name"]) == ("'-step", r"""'=cmd|"x"\x1b[2J\n*a*<b>""")
    assert r'=cmd\|"x"\\x1b\[2J\\n\*a\*\<b>' in format_profile(profile, "markdown")
    assert "\x1b" not in format_profile(profile, "table")
    assert json.loads(format_profile(profile, "json"))["kernels"][0]["name"] == name


def test_json_output_opens_whole(tmp_path, capsys):
    path = tmp_path / "out.json"
    assert run(capsys, *SMALL_SWEEP, "--target", "llvm", "--format", "json", "--output", path)[
        :2
    ] == (0, "")
    assert format_profile(read_profile(path), "json") == path.read_text()
    assert list(tmp_path.iterdir()) == [path]


def test_format_version_1_opens_whole():
    path = Path(__file__).parents[1] / "data" / "profile_v1.json"
    stored, opened = json.loads(path.read_text()), json.loads(read_profile(path).to_json())
    assert opened == {key: value for key, value in stored.items() if key != "tables"}


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ("--model lama-2-7b", "did you mean llama-2-7b"),
        ("--model missing.json", "cannot read"),
        ("--model broken.json", "not valid JSON"),
        ("--prefill 0", "from 1 to 32768"),
        ("--batch -1", "from 1 to 1024"),
        ("--context 9999999", "from 1 to 1048576"),
        ("--arch sm_11", "cannot compile for sm_11"),
        ("--output missing/out.txt", "cannot write"),
        ("--output .", "a folder"),
        ("--model config.json --output config.json", "would be overwritten"),
        ("--plot plot.doc", "must end in"),
        ("--export .", "not an empty folder"),
        ("--replay .", "not a bundle"),
        ("--replay newer", "format version 2"),
        ("--replay damaged", "damaged"),
        ("--model huge.json", "huge.json is over 256 MiB"),
        ("--model ~nosuchuser/config.json", "cannot read ~nosuchuser/config.json"),
        ("--model ~nosuchuser", "unknown model '~nosuchuser'"),
        ("--model loop", "cannot read loop: Too many levels"),
        ("--replay loop", "loop is not a bundle"),
        ("--output loop", "cannot write loop"),
        ("--export loop", "cannot export to loop"),
        ("--replay empty --plot p.png", "empty holds no kernels"),
        ("--replay empty --output empty/kernel0.so", "kernel0.so is also an input"),
        ("--replay empty --output empty/manifest.json", "manifest.json is also an input"),
        ("--model . --output config.json", "would be overwritten"),
        ("--peers", "needs --norms"),
        ("--norms --prefill 4", "does not go with --norms"),
    ],
)
def test_bad_input_gets_one_line(argv, words, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_config(tmp_path)
    Path("broken.json").write_text('{"model_type": ')
    Path("loop").symlink_to("loop")
    with open("huge.json", "wb") as sparse:
        sparse.truncate(13 << 30)
    for name, manifest in (
        ("empty", json.loads(Profile("", "llvm", None, []).to_json())),
        ("newer", {"format_version": 2}),
        ("damaged", {"format_version": 1, "kernels": 3}),
    ):
        Path(name).mkdir()
        Path(name, "manifest.json").write_text(json.dumps(manifest))
    status, out, err = run(capsys, *argv.split())
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert words in err


def test_an_interrupted_run_keeps_the_old_file_and_the_results_so_far(
    tmp_path, capsys, monkeypatch
):
    def stop_at_the_third(self, kernel):
        if kernel.case.op != "rms_norm":
            raise KeyboardInterrupt
        return original(self, kernel)

    original, path = Bench.run, tmp_path / "out.json"
    monkeypatch.setattr(Bench, "run", stop_at_the_third)
    path.write_text("old")
    assert (
        run(capsys, *SMALL_SWEEP, "--target", "llvm", "--format", "json", "--output", path)[0]
        == 130
    )
    assert path.read_text() == "old"
    so_far = read_profile(tmp_path / "out.json.partial").kernels
    assert [kernel.time_us("NormRule") is not None for kernel in so_far] == [True] * 2 + [False] * 4


@pytest.mark.slow
def test_one_kernel_that_fails_loses_only_its_row(tmp_path, capsys, monkeypatch):
    def refuse_softmax(self, mod, *args):
        if "softmax" in mod.script():
            raise RuntimeError("no softmax today")
        return original(self, mod, *args)

    original = build.Builder._build
    monkeypatch.setattr(build.Builder, "_build", refuse_softmax)
    status, out, _ = run(
        capsys, "--model", write_config(tmp_path), "--target", "llvm", "--format", "json"
    )
    *rows, total = json.loads(out)["tables"]["Decode"]
    assert status == 1 and total["name"] == "Total (incomplete)"
    assert [(r["name"], r["error"]) for r in rows if r["time_ms"] is None] == [
        ("softmax", "RuntimeError: no softmax today")
    ]


@pytest.fixture
def foreground():
    """Let Ctrl-C raise, also where a shell started pytest in the background with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("foreground")
@pytest.mark.parametrize(
    "becomes", [RuntimeError("wrapped by TVM"), None], ids=["error", "nothing"]
)
def test_ctrl_c_ends_the_run_whatever_tvm_makes_of_it(becomes, tmp_path, capsys, monkeypatch):
    def interrupted(self, *args):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        builds.append(args)
        if becomes:
            raise becomes

    builds, path = [], tmp_path / "out.txt"
    monkeypatch.setattr(build.Builder, "_build", interrupted)
    path.write_text("old")
    assert run(capsys, *SMALL_SWEEP, "--output", path) == (130, "", "interrupted\n")
    assert (len(builds), path.read_text(), list(tmp_path.iterdir())) == (1, "old", [path])
