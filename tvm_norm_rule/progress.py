"""Shows that a long import or build is still working. A short one prints nothing."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("tvm_norm_rule")
SECONDS_BETWEEN_LINES = 20.0
# Each thread has its own `steps`: all that it is working on, the innermost last.
_local = threading.local()


@contextmanager
def working_on(step: str) -> Iterator[None]:
    """Name the step on stderr while it lasts, unless the package's warnings are turned off."""
    steps = vars(_local).setdefault("steps", [])
    is_done = threading.Event()
    steps.append(step)
    if len(steps) == 1 and logger.isEnabledFor(logging.WARNING):
        threading.Thread(target=_report, args=(steps, is_done), daemon=True).start()
    try:
        yield
    finally:
        is_done.set()
        steps.pop()


def _report(steps: list[str], is_done: threading.Event) -> None:
    start = time.monotonic()
    while not is_done.wait(SECONDS_BETWEEN_LINES):
        seconds = time.monotonic() - start
        print(f"tvm_norm_rule: {': '.join(steps)} ({seconds:.0f} s)", file=sys.stderr, flush=True)
