"""What a kit has found so far. The same file is its output and what it resumes from."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..profile.records import Profile
from ..stored import ProfileError, decode, read_json

FORMAT_VERSION = 1


@dataclass
class Stage:
    profile: Profile  # the kernels that are finished
    total: int
    clocks: list[list[int]] = field(default_factory=list)
    findings: list[str] | None = None  # of compute-sanitizer, once it has finished


@dataclass
class Results:
    kit: str  # its identity
    packed_by: str
    card: str
    runs: list[str] = field(default_factory=list)  # each one's date and machine
    stages: dict[str, Stage] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps({"kit_format_version": FORMAT_VERSION, **asdict(self)}) + "\n"


def read_results(path: Path) -> Results:
    data = read_json(path)
    if data.get("kit_format_version") != FORMAT_VERSION:
        raise ProfileError(f"{path} does not hold a kit's results in format {FORMAT_VERSION}")
    try:
        return decode(Results, data)
    except TypeError as error:
        raise ProfileError(f"{path} is damaged: {error}") from error
