"""The command line's options, all checked before any long work."""

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from ...benchmark.cases import CHAIN, DTYPES, OPS, QUICK, Grid
from ...stored import ProfileError
from ..cards import CARDS, RATES
from ..models.config import PRESETS, QUANTIZATIONS
from ..report.render import PAGE_FORMATS

PROGRAM = "python -m tvm_norm_rule.profile"
# The rule has neighbours to join in it. Llama-2's norms are one launch each already.
_DEFAULT_MODEL = "qwen3"
_MODEL_OPTIONS = (
    "model",
    "quantization",
    "prefill",
    "batch",
    "context",
    "function",
    "size",
    "opt",
    "from_transformers",
)
_CARD_OPTIONS = ("card", "bandwidth", "tflops", "launch_us")
_GRID_OPTIONS = ("ops", "dtypes", "widths", "rows")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ProfileError(message)


def _up_to(most: int) -> Callable[[str], int]:
    def size(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,12}", text) or not 1 <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"must be a whole number from 1 to {most}, not {text!r}"
            )
        return int(text)

    return size


def _positive(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", text) or not float(text):
        raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")
    return float(text)


def _percent(text: str) -> float:
    text = text.removesuffix("%")
    return 0.0 if text == "0" else _positive(text)


def _setting(value: Callable[[str], float], names: Sequence[str] = ()) -> Callable[[str], tuple]:
    def setting(text: str) -> tuple[str, float]:
        name, equals, number = text.rpartition("=")
        if not equals or not name or (names and name not in names):
            known = f", where NAME is one of {', '.join(names)}" * bool(names)
            raise argparse.ArgumentTypeError(f"must be like NAME=8{known}, not {text!r}")
        return name, value(number)

    return setting


def architecture(text: str) -> str:
    if not re.fullmatch(r"sm_[0-9]{2,3}[af]?", text):
        raise argparse.ArgumentTypeError(f"must be like sm_90, not {text!r}")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog=PROGRAM,
        description="Per-kernel time, memory and bandwidth of a model, and what NormRule changes.",
    )
    add = parser.add_argument_group("a model").add_argument
    add(
        "--model",
        metavar="NAME",
        help="an mlc-chat-config.json or a config.json, or its folder; a .onnx file; a Relax "
        "module in JSON; a .pt2 file or TVMScript, either of which can run code when it is "
        f"loaded; or one of {', '.join(PRESETS)} (default: {_DEFAULT_MODEL})",
    )
    add(
        "--from-transformers",
        action="store_true",
        help="profile what from_transformers builds of that preset, config or checkpoint's name",
    )
    add("--function", metavar="NAME", help="default: prefill and decode, or every public one")
    add(
        "--size",
        nargs="+",
        action="extend",
        type=_setting(_up_to(2**31)),
        metavar="NAME=N",
        help="the value of a symbolic size",
    )
    add("--opt", help="mlc-llm's own, for its config (default: O2)")
    add("--quantization", choices=QUANTIZATIONS, help="default: an mlc-llm config's, or q4f16_1")
    add(
        "--prefill",
        type=_up_to(32768),
        metavar="N",
        help="tokens in the prompt, to 32768 (default: 128; 6 on the CPU)",
    )
    add("--batch", type=_up_to(1024), metavar="N", help="sequences at once, to 1024 (default: 1)")
    add(
        "--context",
        type=_up_to(2**20),
        metavar="N",
        help="tokens that decode attends to, to 1048576 (default: 512)",
    )

    add = parser.add_argument_group("norm kernels alone").add_argument
    add("--norms", action="store_true", help="sweep over operators, types, widths and rows")
    add("--quick", action="store_true", help="12 cases in place of 444")
    add("--real-sizes", action="store_true", help="14 cases from real models in their place")
    add("--ops", nargs="+", choices=OPS)
    add("--dtypes", nargs="+", choices=DTYPES)
    add("--widths", nargs="+", type=_up_to(2**20), metavar="N", help="to 1048576")
    add("--rows", nargs="+", type=_up_to(2**20), metavar="N", help="to 1048576")
    add(
        "--peers",
        action="store_true",
        help="also dl.gpu.RMSNorm, PyTorch, FlashInfer and quack, where installed",
    )
    add(
        "--flashinfer",
        type=Path,
        metavar="FILE",
        help="also FlashInfer's CUDA backend, from its norm kernels as a tvm-ffi library",
    )

    add = parser.add_argument_group("tuning").add_argument
    add("--tune", type=Path, metavar="FILE", help="time each norm's plans, and add them to FILE")
    add("--plan", type=Path, metavar="FILE", help="profile the model with such a file's plans")
    add(
        "--candidates",
        action="store_true",
        help="also the rule's other plans: in a sweep, or in a model's bundle for --tune",
    )

    add = parser.add_argument_group("where it runs").add_argument
    add("--target", choices=("cuda", "llvm"), help="default: cuda")
    add("--arch", type=architecture, help="default: the GPU's, or sm_90 without one")
    add("--cache", choices=("cold", "warm"), help="default: cold on a GPU, warm on the CPU")
    add(
        "--export", type=Path, metavar="DIR", help="write a bundle of the kernels, and time nothing"
    )
    add("--replay", type=Path, metavar="DIR", help="time a bundle; needs only TVM's runtime")

    add = parser.add_argument_group("the GPU that floors are computed for").add_argument
    add("--card", type=str.lower, choices=CARDS, help="default: the GPU, or one of --arch")
    add("--bandwidth", type=_positive, metavar="GB/S", help="for another GPU")
    add(
        "--tflops",
        nargs="+",
        action="extend",
        type=_setting(_positive, RATES),
        metavar="TYPE=N",
        help=f"its peak rate for {', '.join(RATES)}",
    )
    add("--launch-us", type=_positive, metavar="N", help="the least time of a launch (default: 1)")

    add = parser.add_argument_group("two stored profiles").add_argument
    add("--compare", nargs=2, type=Path, metavar=("OLD", "NEW"), help="JSON files or bundles")
    add(
        "--max-regression",
        type=_percent,
        metavar="PERCENT",
        help="exit with status 1 if a kernel or a step is worse by more than this",
    )

    add = parser.add_argument_group("output").add_argument
    add("--trace", type=Path, metavar="FILE", help="the measured steps as a trace for Perfetto")
    add("--format", choices=PAGE_FORMATS, default="table")
    add("--output", type=Path, metavar="FILE", help="results so far are kept in FILE.partial")
    add("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf; needs matplotlib")
    return parser


def parse(argv: list[str]) -> argparse.Namespace:
    options = _parser().parse_args(argv)

    def refuse(names: tuple[str, ...], why: str) -> None:
        if given := next((name for name in names if getattr(options, name)), None):
            raise ProfileError(f"--{given.replace('_', '-')} {why}")

    if options.compare:
        own = ("compare", "max_regression", "format", "output")
        refuse(
            tuple(name for name in vars(options) if name not in own), "does not go with --compare"
        )
    elif options.max_regression is not None:
        raise ProfileError("--max-regression needs --compare")
    elif options.replay:
        refuse(
            (*_MODEL_OPTIONS, "target", "arch", "export", "candidates", "plan"),
            "does not go with --replay: the bundle fixes it",
        )
    elif options.norms:
        refuse((*_MODEL_OPTIONS, *_CARD_OPTIONS, "trace", "plan"), "does not go with --norms")
    else:
        refuse(
            (*_GRID_OPTIONS, "quick", "real_sizes", "peers", "flashinfer"),
            "needs --norms",
        )
        if options.candidates and not (options.export or options.tune):
            raise ProfileError("--candidates needs --norms, or --export for a model")
    if options.tune:
        refuse(("plan", "trace", "plot", "peers", "flashinfer"), "does not go with --tune")
        refuse(
            ("export",), "does not go with --tune: export with --candidates, and tune the replay"
        )
    if options.real_sizes:
        refuse((*_GRID_OPTIONS, "quick", "candidates"), "does not go with --real-sizes")
    if options.target == "llvm":
        refuse(
            ("arch", "card", "tune", "plan", "candidates", "flashinfer", "from_transformers"),
            "does not go with --target llvm",
        )
    if options.export:
        refuse(("cache", "flashinfer", "trace"), "does not go with --export: give it to --replay")
    options.model = _DEFAULT_MODEL if options.model is None else options.model
    options.size = dict(options.size or ())
    options.tflops = dict(options.tflops or ())
    if options.card and not options.replay:
        options.arch = options.arch or CARDS[options.card].arch
    return options


def grid_of(options: argparse.Namespace, whole: Grid) -> Grid:
    chosen = {
        name: tuple(dict.fromkeys(values))
        for name in _GRID_OPTIONS
        if (values := getattr(options, name))
    }
    grid = replace(QUICK if options.quick else whole, **chosen)
    if grid.ops == (CHAIN,) and 1 not in grid.rows:
        raise ProfileError(f"{CHAIN} has one row, so --rows must include 1")
    return grid
