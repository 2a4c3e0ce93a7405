"""Runs a bench in a process of its own, as a fault on a GPU ends all CUDA work in a process.

The two exchange lines of JSON through named pipes. compute-sanitizer may stand between them, and
its manual does not promise to pass on standard input. The other's program is worker.py.
"""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...stored import ProfileError, decode
from ..records import Kernel
from .bench import Bench, Settings
from .clocks import Reading

_STANDARD_ERROR = 2
# Ends the last line of replies once the process has ended. No line of JSON has it.
_ENDED = "\0\n"


class OutOfTime(Exception):
    pass


class _Child:
    """A process that reads lines from one named pipe, and answers through another."""

    def __init__(self, command: list[str]) -> None:
        self._stack = contextlib.ExitStack()
        folder = self._stack.enter_context(tempfile.TemporaryDirectory())
        paths = [os.path.join(folder, name) for name in ("requests", "replies")]
        for path in paths:
            os.mkfifo(path)
        # Opened in both directions, a pipe does not wait for a process that may never come.
        requests, replies = (os.open(path, os.O_RDWR) for path in paths)
        self.requests = self._stack.enter_context(os.fdopen(requests, "w"))
        self.replies = self._stack.enter_context(os.fdopen(replies))
        # In a group of its own, so that compilers that it has started are killed with it.
        self.process = subprocess.Popen(
            [*command, *paths],
            stdin=subprocess.DEVNULL,
            stdout=_STANDARD_ERROR,  # whatever a library prints is no part of the report
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )
        self._mourner = threading.Thread(target=self._announce_end, args=[replies], daemon=True)
        self._mourner.start()

    def _announce_end(self, replies: int) -> None:
        self.process.wait()
        os.write(replies, _ENDED.encode())

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._mourner.join()
        self._stack.close()


class IsolatedBench:
    """A `Bench` on a bundle. A variant that takes the process down is named, and the rest go on.

    Past `deadline`, on the monotonic clock, it raises OutOfTime. A variant that says nothing for
    `patience` seconds has failed. `wrapper` is a command that runs the process.
    """

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        kind: type[Bench] = Bench,
        wrapper: Sequence[str] = (),
        deadline: float = math.inf,
        patience: float = threading.TIMEOUT_MAX,
    ) -> None:
        job = [f"{kind.__module__}:{kind.__name__}", str(folder), asdict(settings)]
        python = [sys.executable, *(["-S"] if sys.flags.no_site else [])]
        self._command = [*wrapper, *python, "-m", f"{__package__}.worker", json.dumps(job)]
        self._deadline = deadline
        self._patience = patience
        self._child: _Child | None = None
        self.environment: dict[str, str] = {}
        self.notes: list[str] = []

    def run(self, kernel: Kernel) -> Reading | None:
        failed: dict[str, str] = {}
        while True:
            reply = self._ask([asdict(kernel), failed])
            variant = None
            while "at" in reply:
                variant = reply["at"]
                reply = self._receive()
            if "done" in reply:
                kernel.variants = decode(Kernel, reply["done"]).variants
                return reply["clocks"]
            self.close()
            if variant is None or variant in failed:
                kernel.fail(reply["lost"])
                return None
            failed[variant] = reply["lost"]

    def finish(self) -> None:
        """Let the process end by itself, so that a wrapper can write its report."""
        if self._child:
            self._child.requests.close()
            self._receive()

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None

    def _ask(self, request: object) -> dict[str, Any]:
        if self._child is None:
            self._child = _Child(self._command)
            if "lost" in (greeting := self._receive()):
                raise ProfileError(f"cannot start measuring: {greeting['lost']}")
            self.environment = greeting["environment"]
            self.notes = greeting["notes"]
        print(json.dumps(request), file=self._child.requests, flush=True)
        return self._receive()

    def _receive(self) -> dict[str, Any]:
        assert self._child
        start = time.monotonic()
        watchdog = threading.Timer(min(self._deadline - start, self._patience), self._child.kill)
        watchdog.start()
        try:
            if not (line := self._child.replies.readline()).endswith(_ENDED):
                return json.loads(line)
        finally:
            watchdog.cancel()
        if time.monotonic() >= self._deadline:
            raise OutOfTime
        if time.monotonic() - start >= self._patience:
            return {"lost": f"it did not finish within {self._patience:.0f} s"}
        status = self._child.process.returncode
        cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        return {"lost": f"its process ended with {cause}"}
