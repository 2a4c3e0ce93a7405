"""The process in which an `IsolatedBench` runs its kernels."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name
from typing import IO, Any

from ...stored import ProfileError, decode
from ..records import Kernel, first_line
from . import bundle
from .bench import DeviceLost, Settings
from .machine import NoMachine, arch_of, find_machine


def _serve(
    kind: str, folder: str, settings: dict[str, Any], requests: IO[str], replies: IO[str]
) -> None:
    def reply(**message: object) -> None:
        print(json.dumps(message), file=replies, flush=True)

    try:
        if isinstance(machine := find_machine("cuda"), NoMachine):
            raise ProfileError(machine.reason)
        load = bundle.loader(Path(folder), arch_of(machine))
        bench = resolve_name(kind)(load, machine, Settings(**settings), lambda at: reply(at=at))
        reply(environment=bench.environment, notes=bench.notes)
        for line in requests:
            stored, failed = json.loads(line)
            kernel = decode(Kernel, stored)
            clocks = bench.run(kernel, failed)
            reply(done=asdict(kernel), clocks=clocks)
    except Exception as error:
        is_plain = isinstance(error, (DeviceLost, ProfileError))
        reply(lost=str(error) if is_plain else first_line(error))
        os._exit(1)  # freeing a tensor on a lost device would abort


if __name__ == "__main__":
    job, requests_path, replies_path = sys.argv[1:]
    with open(requests_path) as requests, open(replies_path, "w") as replies:
        kind, folder, settings = json.loads(job)
        _serve(kind, folder, settings, requests, replies)
