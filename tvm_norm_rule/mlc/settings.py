"""Reads this package's settings out of mlc-llm's `--opt`."""

import itertools
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import MlcError

if TYPE_CHECKING:
    from ..schedule.request import Request

FLAG = "norm_rule"
DEPENDENT_FLAG = "norm_dependent_launch"
PLAN_FLAG = "norm_plan"
_FIELD_OF = {FLAG: "enabled", DEPENDENT_FLAG: "dependent_launch"}


@dataclass(frozen=True)
class Settings:
    enabled: bool = False
    dependent_launch: bool = False
    requests: tuple["Request", ...] = ()
    plan_file: str | None = None  # it takes the place of `requests`

    def check(self) -> None:
        if self.dependent_launch and not self.enabled:
            raise MlcError(f"{DEPENDENT_FLAG}=1 is for the rule's kernels, so add {FLAG}=1")
        if self.plan_file and not self.enabled:
            raise MlcError(f"{PLAN_FLAG} is for the rule's kernels, so add {FLAG}=1")
        self.all_requests()

    def all_requests(self) -> tuple["Request", ...]:
        if self.plan_file is None:
            return self.requests
        from ..schedule.request import requests_in

        try:
            return tuple(requests_in(Path(self.plan_file))[0])
        except ValueError as error:
            raise MlcError(str(error)) from error


def split_opt(opt: str, settings: Settings) -> tuple[Settings, str | None]:
    """Return `settings` as changed by `opt`, and the part of `opt` that is mlc-llm's own.

    That is None if `opt` holds only our settings, as even an empty one turns mlc-llm's default
    optimisations off.
    """
    items = [item.strip() for item in opt.split(";")]
    ours = [item for item in items if item.partition("=")[0].strip() in (*_FIELD_OF, PLAN_FLAG)]
    if not ours:
        return settings, opt
    for item in ours:
        name, _, value = map(str.strip, item.partition("="))
        if name == PLAN_FLAG:
            if not value:
                raise MlcError(f"--opt takes {PLAN_FLAG}=FILE, not {item!r}")
            settings = replace(settings, plan_file=os.path.expanduser(value))
            continue
        if value not in ("0", "1"):
            raise MlcError(f"--opt takes {name}=0 or {name}=1, not {item!r}")
        settings = replace(settings, **{_FIELD_OF[name]: value == "1"})  # type: ignore[arg-type]
    return settings, ";".join(item for item in items if item and item not in ours) or None


def split_arguments(argv: list[str], keeps_opt: bool) -> tuple[Settings, list[str], str | None]:
    """Return our settings, mlc-llm's arguments, and its part of the last `--opt`.

    That part stays among the arguments only if the command `keeps_opt`.
    """
    settings = Settings()
    rest = list[str]()
    theirs = None
    words = iter(argv)
    for word in words:
        option, equals, value = word.partition("=")
        if option not in ("--opt", "--op"):  # argparse takes any unambiguous prefix
            rest.append(word)
            continue
        given = [word] if equals else [word, *itertools.islice(words, 1)]
        opt = value if equals else "".join(given[1:])
        settings, theirs = split_opt(opt, settings)
        if keeps_opt and theirs is not None:
            rest += given if theirs == opt else [option, theirs]
    settings.check()
    return settings, rest, theirs
