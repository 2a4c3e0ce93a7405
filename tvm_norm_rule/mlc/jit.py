"""Brings the rule to the libraries that `chat`, `serve` and `MLCEngine` compile on first use.

mlc-llm's `jit` names a library by a hash of the model and the optimisation flags. If it has none of
that name, it runs `python -m mlc_llm compile` with those flags in another process.
"""

import hashlib
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from ..patching import with_attributes
from .errors import MOVED, MlcError
from .settings import DEPENDENT_FLAG, FLAG, Settings, split_opt

if TYPE_CHECKING:
    from ..schedule.request import Request

_MODULE = "mlc_llm.interface.jit"
_PLANS_VARIABLE = "TVM_NORM_RULE_JIT_PLANS"  # takes them to the other process


@contextmanager
def just_in_time(
    settings: Settings, report: Callable[[str], None], default_opt: str | None = None
) -> Iterator[None]:
    """Apply `settings` to each just-in-time build, unless the build's own `opt` changes them."""
    try:
        module = importlib.import_module(_MODULE)
    except ImportError:  # then mlc-llm cannot build that way either
        yield
        return
    stock = getattr(module.jit, "without_norm_rule", module.jit)

    def jit(model_path: Path, overrides: dict, device: Any, *args: Any, **kwargs: Any) -> Any:
        opt = default_opt if overrides.get("opt") is None else overrides["opt"]
        own, opt = (settings, None) if opt is None else split_opt(opt, settings)
        own.check()
        arguments = (model_path, overrides | {"opt": opt}, device, *args)
        if not own.enabled:
            return stock(*arguments, **kwargs)
        with _building_with_rule(module, own):
            result = stock(*arguments, **kwargs)
        report(f"the library {result.model_lib_path} was built with {FLAG}=1")
        return result

    jit.without_norm_rule = stock  # type: ignore[attr-defined]
    with with_attributes(module, jit=jit):
        yield


def inherited_requests() -> tuple["Request", ...]:
    """Return the requests of the process that has started this build, if one has."""
    from ..schedule.request import Request

    return tuple(map(Request.from_json, json.loads(os.environ.get(_PLANS_VARIABLE, "[]"))))


@contextmanager
def _building_with_rule(module: ModuleType, settings: Settings) -> Iterator[None]:
    """Add a key to the flags that `jit` hashes, and have it run this package's command line.

    mlc-llm's own command line refuses the key, so no library without the rule can get that name.
    """
    if not (hasattr(module, "OptimizationFlags") and hasattr(module, "subprocess")):
        raise MlcError(f"{MOVED}: its just-in-time build has changed")
    stock_flags = module.OptimizationFlags
    plans = json.dumps([request.to_json() for request in settings.all_requests()])
    ours = f"{FLAG}=1;{DEPENDENT_FLAG}={int(settings.dependent_launch)}"
    key = f";{FLAG}_key={_digest(plans)}"
    asked: list[str] = []

    class KeyedFlags:
        def __init__(self, opt: str) -> None:
            asked.append(opt)
            self._text = f"{stock_flags.from_str(opt)!r};{ours}{key}"

        def __repr__(self) -> str:
            return self._text

    def run(command: list[str], **options: Any) -> Any:
        if command[:4] != [sys.executable, "-m", "mlc_llm", "compile"]:
            raise MlcError(f"{MOVED}: its just-in-time build runs another command")
        arguments = [word.removesuffix(key) for word in command[3:]]
        options["env"] = {**(options.get("env") or os.environ), _PLANS_VARIABLE: plans}
        return subprocess.run([sys.executable, "-m", __package__, *arguments], **options)

    with with_attributes(
        module,
        OptimizationFlags=SimpleNamespace(from_str=KeyedFlags),
        subprocess=SimpleNamespace(run=run),
    ):
        yield
    if not asked:
        raise MlcError(f"{MOVED}: its just-in-time build names libraries in another way")


def _digest(plans: str) -> str:
    """Hash the plans and this package's source, so that an upgrade rebuilds the library."""
    digest = hashlib.sha256(plans.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
