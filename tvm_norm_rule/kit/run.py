"""What a kit does on the GPU machine: runs its stages until they or the time are used up."""

import copy
import logging
import math
import os
import re
import shutil
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from .. import __version__
from ..plan_file import PlanFile
from ..profile import tuning
from ..profile.cards import find_card
from ..profile.cli.command import run_command
from ..profile.cli.options import Parser
from ..profile.output import check_writable, write_whole
from ..profile.run.isolation import IsolatedBench, OutOfTime
from ..profile.run.machine import Machine, NoMachine, arch_of, find_machine, gpu_name
from ..profile.run.measure import describe_run, outcome
from ..stored import ProfileError, decode, read_json
from . import bootstrap, contents, stages
from .report import failures, report, summary
from .results import Results, Stage, read_results

logger = logging.getLogger("tvm_norm_rule.profile")
RESULTS = "results.json"
REPORT = "report.md"
PLANS = "plans.json"
# Of the budget, for ending a process that holds gigabytes, writing the files and removing the kit.
_RESERVED_SECONDS = 10
_SAVE_SECONDS = 15


def main(kit: Path, argv: list[str]) -> int:
    parser = Parser(prog="python3 KIT", description="Checks and times NormRule on this GPU.")
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="DIR", help=f"gets {REPORT} and {RESULTS}")
    add("--minutes", type=float, default=9, help="ends within so many (default: 9)")
    add(
        "--resume",
        type=Path,
        metavar="FILE",
        help=f"an earlier {RESULTS} (default: the one in DIR)",
    )
    add("--stages", nargs="+", choices=stages.ORDER, default=stages.ORDER, help="only these")
    return run_command(lambda: _run(kit, parser.parse_args(argv)))


def _run(kit: Path, options: Namespace) -> int:
    if not _RESERVED_SECONDS < 60 * options.minutes < math.inf:
        raise ProfileError(
            f"--minutes must come to over {_RESERVED_SECONDS} s, not {options.minutes}"
        )
    spent = time.time() - float(os.environ.get(bootstrap.STARTED, time.time()))
    deadline = time.monotonic() - spent + 60 * options.minutes - _RESERVED_SECONDS
    held = decode(contents.Contents, read_json(kit / contents.MANIFEST))
    if isinstance(machine := find_machine("cuda"), NoMachine):
        raise ProfileError(f"the kit needs a GPU, and {machine.reason}")
    if arch_of(machine) != held.arch.rstrip("af"):
        raise ProfileError(f"the kit is for {held.arch}; pack one with --arch {arch_of(machine)}")
    work = stages.plan_stages(kit, held)
    results = _resumed(options, held, machine.device.device_name)
    results.runs.append(
        f"{time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}, {machine.description}"
    )
    for name, todo in work.items():
        empty = copy.deepcopy(replace(todo.profile, kernels=[]))
        empty.card = find_card(None, gpu_name(machine), held.arch) if empty.steps else None
        stage = results.stages.setdefault(name, Stage(empty, len(todo.profile.kernels)))
        stage.total = max(stage.total, len(todo.profile.kernels))  # the first kit has fewer
        # One that was stored without kernels does not show whether it is a sweep.
        stage.profile = type(empty)(**vars(stage.profile))
    options.output.mkdir(parents=True, exist_ok=True)
    for name in (RESULTS, REPORT):
        check_writable(options.output / name)

    def is_left(name: str) -> bool:
        return len(results.stages[name].profile.kernels) < len(work[name].profile.kernels)

    run = _Run(results, options.output, machine, deadline)
    try:
        with suppress(OutOfTime):
            for name in work:
                if name in options.stages and is_left(name):
                    run.stage(name, work[name])
    finally:
        run.save()
    print(summary(results))
    if any(is_left(name) for name in options.stages if name in work):
        print(f"Not finished. Run it again, elsewhere with --resume and a copy of {RESULTS}.")
    elif held.is_first:
        print("That was the first kit. The whole one goes on from these results.")
    return int(run.was_hindered or any(map(failures, results.stages.values())))


def _resumed(options: Namespace, held: contents.Contents, card: str) -> Results:
    own = options.output / RESULTS
    path = (
        options.resume / RESULTS if options.resume and options.resume.is_dir() else options.resume
    )
    if not path and not own.exists():
        return Results(held.identity, held.packed_by, card)
    results = read_results(path or own)
    if results.kit != held.identity:
        raise ProfileError(f"{path or own} is from another kit; begin afresh in another folder")
    if results.card != card:
        raise ProfileError(
            f"{path or own} is from a {results.card}, and would not compare with a {card}"
        )
    if path and own.exists():
        there = read_results(own)
        if there.kit != results.kit or there.runs != results.runs[: len(there.runs)]:
            raise ProfileError(f"{own} holds results that {path} lacks, and would be overwritten")
    return results


class _Run:
    def __init__(self, results: Results, output: Path, machine: Machine, deadline: float) -> None:
        self._results = results
        self._output = output
        self._machine = machine
        self._deadline = deadline
        self._saved = time.monotonic()
        self.was_hindered = False

    def save(self) -> None:
        write_whole(self._output / RESULTS, self._results.to_json().encode())
        write_whole(self._output / REPORT, report(self._results).encode())
        stage = self._results.stages.get(stages.CANDIDATES)
        if stage and len(stage.profile.kernels) == stage.total:  # a plan needs all of its cases
            plans = PlanFile(self._results.card, arch_of(self._machine), __version__)
            tuning.enter(plans, stage.profile, len(stage.profile.kernels))
            write_whole(self._output / PLANS, plans.to_json().encode())
        self._saved = time.monotonic()

    def stage(self, name: str, work: stages.Work) -> None:
        """Run a stage. One that cannot start says why, and leaves the time to the next."""
        stage = self._results.stages[name]
        prefix = f"The stage {name} could not run: "
        stage.profile.notes = [note for note in stage.profile.notes if not note.startswith(prefix)]
        try:
            if name in stages.SANITIZERS:
                self._sanitize(name, work, stage)
            else:
                self._measure(name, work, stage)
        except ProfileError as error:
            stage.profile.notes.append(f"{prefix}{error}.")
            logger.error("%s%s", prefix, error)
            self.was_hindered = True
            if work.settings.flashinfer:  # built on another machine, so the likeliest cause
                stage.profile.notes[-1] = f"FlashInfer's library was left out: {error}."
                self.stage(name, replace(work, settings=replace(work.settings, flashinfer=None)))
        self.save()

    def _measure(self, name: str, work: stages.Work, stage: Stage, *wrapper: str) -> None:
        bench = IsolatedBench(
            work.folder, work.settings, work.bench, wrapper, self._deadline, work.patience
        )
        with closing(bench):
            for kernel in copy.deepcopy(work.profile.kernels[len(stage.profile.kernels) :]):
                if reading := bench.run(kernel):
                    stage.clocks.append(reading)
                stage.profile.kernels.append(kernel)
                describe_run(stage.profile, self._machine, bench, stage.clocks)
                done = len(stage.profile.kernels)
                logger.info("%s %d/%d: %s", name, done, stage.total, outcome(kernel))
                if time.monotonic() - self._saved > _SAVE_SECONDS:
                    self.save()
            if wrapper:
                bench.finish()

    def _sanitize(self, tool: str, work: stages.Work, stage: Stage) -> None:
        """Run a sanitizer on all cases or on none, as its verdict comes when the process ends."""
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        program = shutil.which("compute-sanitizer") or shutil.which(
            "compute-sanitizer", path=toolkit
        )
        if not program:
            raise ProfileError("compute-sanitizer was not found")
        draft = copy.deepcopy(stage)
        with tempfile.TemporaryDirectory() as logs:
            # cuda-bindings probes for functions that a driver may lack, which is no kernel's fault.
            options = ("--tool", tool, "--report-api-errors", "no", "--log-file", f"{logs}/%p.log")
            # It would give up on a Python that is slow to make its first CUDA call.
            self._measure(tool, work, draft, program, *options, "--launch-timeout", "0")
            text = "".join(log.read_text(errors="replace") for log in Path(logs).iterdir())
        lines = [line.strip("= ") for line in text.splitlines() if line.strip("= ")]
        counts = re.findall(r"SUMMARY: (\d+)", text)
        is_clean = counts and not any(map(int, counts))
        stage.profile = draft.profile
        stage.findings = [] if is_clean else ["; ".join(lines[:12]) or "it wrote no report"]


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
