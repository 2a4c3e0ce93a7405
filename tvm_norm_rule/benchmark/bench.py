"""Checks and times the sweep's cases beside the peers. It needs only TVM's runtime."""

from ..profile.records import Kernel, SweepKernel
from ..profile.run.bench import Bench, Settings
from ..profile.run.runners import Peers
from .cases import CHAIN
from .peers import available_peers


class SweepBench(Bench):
    def _find_peers(self, settings: Settings) -> Peers:
        return available_peers(self._machine, settings)

    def _has_peers(self, kernel: Kernel) -> bool:
        return isinstance(kernel, SweepKernel) and kernel.case.op != CHAIN
