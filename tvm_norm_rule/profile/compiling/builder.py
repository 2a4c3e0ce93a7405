"""Compiles kernels, each into a library of its own so that one failure costs one row."""

import logging
import math
import platform
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir.transform import Pass
from tvm.s_tir import dlight as dl
from tvm.target import Target

from ... import compat
from ...codegen import build_hooks
from ...codegen.workspaces import with_split_rows
from ...cuda import nvrtc, sass
from ...cuda.cubin import Compiled
from ...pipeline import stock_scheduling
from ...rule import NormRule
from ...schedule.plan import Asked
from ...stored import ProfileError
from ...workarounds.quick_parsing import quick_parsing
from ..interrupt import stop_if_interrupted
from ..records import COPY, EMPTY, Argument, Invocation, Kernel, Profile, Variant, first_line
from ..run.bundle import Code
from ..run.machine import default_arch
from . import floors
from .work import Launch, launches_in

logger = logging.getLogger("tvm_norm_rule.profile")
# No finer than F16C, so that a bundle runs on another machine.
HOST = Target({"kind": "llvm", "mattr": ["+f16c"]} if platform.machine() == "x86_64" else "llvm")

# A library, and those of its kernels that run, if not all do.
_Counted = tuple[str, frozenset[str] | None]


class Builder:
    def __init__(self, target: Target | dict | str) -> None:
        target = Target(target)
        if target.kind.name not in ("cuda", "llvm"):
            raise ProfileError(f"the target must be cuda or llvm, not {target.kind.name}")
        build_hooks.install()  # a write has an assertion, also in a model without a norm
        self.target = target
        self.on_gpu = target.kind.name == "cuda"
        self.arch = str(target.attrs["arch"]) if self.on_gpu else None
        self.rule = NormRule()  # for a model's norms
        self.libraries: dict[str, tvm.runtime.Module] = {}
        self._names: dict[tuple, str | Exception] = {}
        self._no_nvrtc = nvrtc.unavailable() if self.on_gpu else None
        self._counts_code = self.on_gpu and not self._no_nvrtc
        if self._counts_code and str(self.arch).rstrip("af") not in nvrtc.architectures():
            known = ", ".join(nvrtc.architectures())
            raise ProfileError(f"NVRTC cannot compile for {self.arch}, only for {known}")
        # NVRTC and the disassembler release the GIL, so they run beside TVM.
        self._pool = ThreadPoolExecutor(2)
        # Beside a GPU, TVM asks for the code as it builds, and the counts need it again.
        self._compile_source = cache(partial(nvrtc.compile_cuda, arch=str(self.arch)))
        self._compiled: dict[str, Future[Compiled]] = {}
        self._counted: list[tuple[Variant, _Counted]] = []

    @staticmethod
    def for_kind(kind: str, arch: str | None = None) -> "Builder":
        if kind == "llvm":
            return Builder(HOST)
        # Every architecture grants a block this much; dlight warns if it is not told.
        cuda = {"kind": kind, "arch": arch or default_arch(), "max_shared_memory_per_block": 49152}
        return Builder(Target(cuda, HOST))

    def use_plan(self, plan: Asked) -> None:
        self.rule = NormRule(plan)
        self.rule.check_target(self.target)

    def close(self) -> None:
        """Drop what NVRTC has not begun, so that an interrupted run ends at once."""
        self._pool.shutdown(cancel_futures=True)

    def launches(
        self, func: tirx.PrimFunc, arguments: list[Argument], schedule: Sequence[Pass]
    ) -> list[Launch] | None:
        """Return the launches in one call of `func`, or None if those passes cannot schedule it."""
        if not self.on_gpu:
            return [Launch("main", None)]
        mod = tvm.IRModule({"main": func.without_attr("target")})
        try:
            with self.target, quick_parsing():
                mod = tvm.transform.Sequential(schedule)(mod)
        except Exception:
            stop_if_interrupted()
            return None
        func = with_split_rows(mod["main"])
        return launches_in(func, arguments) or [Launch("main_kernel", None)]

    def variant(
        self,
        name: str,
        steps: Sequence[tuple[tirx.PrimFunc, Iterable[int]]],
        rule: dl.ScheduleRule | None = None,
        insist: bool = False,
        schedule: Sequence[Pass] = (),
        norm_at: int = -1,
        launches: Sequence[Launch] | None = None,
    ) -> Variant:
        """Build `steps` with `schedule` or the default list.

        On the norm, `rule` is first, or alone. With `launches`, only their code is counted.
        """
        try:
            built = []
            for at, (func, positions) in enumerate(steps):
                is_norm = at == norm_at % len(steps)
                library = self._library(
                    func, self.target, rule if is_norm else None, insist and is_norm, schedule
                )
                built.append(Invocation(library, list(positions)))
                if self._counts_code:
                    self._compile(library)
        except Exception as error:  # whatever TVM raises belongs in this kernel's row
            return Variant(name, error=first_line(error))
        variant = Variant(name, built)
        if self._counts_code:
            names = frozenset(launch.kernel for launch in launches) if launches else None
            self._counted.append((variant, (built[norm_at].library, names)))
        return variant

    def floors(self, size: int) -> list[Variant]:
        shape = [max(math.ceil(size / 2 / floors.VECTOR_BYTES), 1), floors.WORDS_PER_VECTOR]
        tensors = [Argument(shape, "uint32", role) for role in ("input", "output")]
        copy, empty = (
            make(self.on_gpu).with_attr(compat.IS_SCHEDULED, True)
            for make in (floors.copy_kernel, floors.empty_kernel)
        )
        return [
            replace(self.variant(COPY, [(copy, (0, 1))]), arguments=tensors),
            replace(
                self.variant(EMPTY, [(empty, (0,))]), arguments=[Argument([1], "uint32", "output")]
            ),
        ]

    def reference(self, func: tirx.PrimFunc) -> str:
        return self._library(func, HOST, None, False)

    def _library(
        self,
        func: tirx.PrimFunc,
        target: Target,
        rule: dl.ScheduleRule | None,
        insist: bool,
        schedule: Sequence[Pass] = (),
    ) -> str:
        func = func.without_attr("target").with_attr(compat.GLOBAL_SYMBOL, "main")
        rule = rule if target.kind.name == "cuda" else None
        key = (
            tvm_ffi.StructuralKey(func),
            str(target),
            type(rule),
            (rule.requests, rule.dependent_launch) if isinstance(rule, NormRule) else None,
            insist,
        )
        if key not in self._names:
            self._names[key] = name = f"kernel{len(self._names)}"
            try:
                self.libraries[name] = self._build(
                    tvm.IRModule({"main": func}), target, rule, insist, schedule
                )
            except Exception as error:
                self._names[key] = error  # the sweep asks again for each number of rows
        stop_if_interrupted()
        if isinstance(found := self._names[key], Exception):
            raise found
        return found

    def _build(
        self,
        mod: tvm.IRModule,
        target: Target,
        rule: dl.ScheduleRule | None,
        insist: bool,
        schedule: Sequence[Pass],
    ) -> Any:
        passes = [dl.ApplyDefaultSchedule(rule)] if rule else []
        if target.kind.name == "cuda" and not insist:
            passes += schedule or stock_scheduling(target, falls_through=False)
        with target, nvrtc.compiling_for(str(self.arch), self._cubin), quick_parsing():
            mod = tvm.transform.Sequential(passes)(mod)
            # These are the launches that a model gets. Timing has one stream, and warms up first.
            return tvm.tirx.build(tvm.IRModule({"main": with_split_rows(mod["main"])}), target)

    def _cubin(self, source: str) -> bytes:
        return self._compile_source(source).cubin

    def _source(self, library: str) -> str:
        return str(self.libraries[library].imports[0].inspect_source("cuda"))

    def _compile(self, library: str) -> Future[Compiled]:
        if library not in self._compiled:
            source = self._source(library)
            self._compiled[library] = self._pool.submit(self._compile_source, source)
        return self._compiled[library]

    def _code_of(self, counted: _Counted) -> Compiled:
        library, names = counted
        code = self._compile(library).result()
        return code.only(names) if names else code

    def profile(self, title: str, kernels: list[Kernel]) -> Profile:
        """Return the kernels as an untimed profile, once NVRTC has finished with them."""
        for variant, counted in self._counted:
            try:
                counts = self._code_of(counted).counts
                if len(variant.steps) > 1:
                    each = (self._compile(step.library).result().counts for step in variant.steps)
                    counts = replace(counts, launches=sum(own.launches for own in each))
                variant.code = asdict(counts)
            except nvrtc.CompileError as error:
                variant.error = str(error)
        profile = Profile(title, self.target.kind.name, self.arch, kernels)
        profile.environment["compiled with"] = f"TVM {tvm.__version__}"
        if self._no_nvrtc:
            profile.notes.append(f"Compiled code was not counted: {self._no_nvrtc}.")
        elif self.on_gpu:
            profile.environment["compiled with"] += f" and NVRTC {nvrtc.version()} for {self.arch}"
            if sass.disassembler():
                replaced = {name for kernel in kernels for name in kernel.replaces}
                self._count_trips(
                    [k for k in kernels if k.is_norm or k.declined or k.name in replaced]
                )
            else:
                profile.notes.append(f"Round trips were not counted: {sass.MISSING}.")
        else:
            profile.notes.append(
                "NormRule is for CUDA only. On the CPU it and stock are the same unscheduled code."
            )
        return profile

    def _count_trips(self, norms: list[Kernel]) -> None:
        shown = {id(v) for kernel in norms for v in kernel.variants if v.code and not v.arguments}
        counted = [(variant, code) for variant, code in self._counted if id(variant) in shown]
        codes = list(dict.fromkeys(code for _, code in counted))
        found = self._pool.map(lambda code: self._code_of(code).round_trips, codes)
        trips = dict(zip(codes, found))
        for variant, code in counted:
            if variant.code and (count := trips[code]) is not None:
                variant.code["round_trips"] = count

    def code(self) -> Code:
        done = {name: job for name, job in self._compiled.items() if not job.exception()}
        cubins = {self._source(name): job.result().cubin for name, job in done.items()}
        return Code(self.libraries, cubins)
