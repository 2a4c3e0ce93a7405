"""The kit's `__main__.py`: unpacks it and starts the run. It may use only the standard library."""

import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from importlib.util import find_spec
from pathlib import Path

PAYLOAD = "payload.tar.xz"
PYTHON = "python-version"
# What the kit needs in its own version, and what it brings in case the machine lacks it.
SITE = "site"
SPARES = "spares"
STARTED = "TVM_NORM_RULE_KIT_STARTED"


def _is_missing(module: str) -> bool:
    try:
        return find_spec(module) is None
    except ImportError:  # its parent is missing too
        return True


def main() -> int:
    started = time.time()
    running = "{}.{}".format(*sys.version_info)
    with zipfile.ZipFile(sys.argv[0]) as kit, tempfile.TemporaryDirectory() as folder:
        if (wanted := kit.read(PYTHON).decode()) != running:
            print(f"error: this kit is for Python {wanted}, not {running}", file=sys.stderr)
            return 2
        with tarfile.open(fileobj=kit.open(PAYLOAD), mode="r|xz") as payload:
            payload.extractall(folder, filter="data")
        spares = [path for path in Path(folder, SPARES).iterdir() if _is_missing(path.name)]
        paths = [Path(folder, SITE), *spares, os.environ.get("PYTHONPATH")]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            # Or a checkout in the working folder would be imported in place of the kit's package.
            "PYTHONSAFEPATH": "1",
            # Or tvm-ffi may spend a minute compiling an extension for PyTorch.
            "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
            STARTED: str(started),
        }
        command = [sys.executable, "-m", "tvm_norm_rule.kit.run", folder, *sys.argv[1:]]
        # A script's background job ignores SIGINT, and the run would inherit that.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        run = subprocess.Popen(command, env=environment, start_new_session=True)
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # it saves its results first
            signal.signal(stop, lambda *_: run.send_signal(signal.SIGINT))
        return run.wait()


if __name__ == "__main__":
    sys.exit(main())
