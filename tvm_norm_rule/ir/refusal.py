"""A refusal, and the exception that carries one."""

from dataclasses import dataclass
from enum import Enum


class Cause(str, Enum):
    """The kinds of refusal. Programs test these, as the wording of a reason may change."""

    WRONG_TARGET = "wrong_target"
    NOT_SCHEDULABLE = "not_schedulable"  # it is no PrimFunc of blocks, or is scheduled already
    NOT_A_NORM = "not_a_norm"
    NO_SQUARE = "no_square"  # it is a norm if another kernel has squared its input
    IN_PIECES = "in_pieces"  # the norm's steps are in several kernels, and cannot be joined
    UNSUPPORTED = "unsupported"  # a statement, operation, type or buffer
    UNPROVEN = "unproven"  # the order of its reads and writes could change its result
    NOT_ROW_WISE = "not_row_wise"  # its work does not divide into rows
    TOO_LARGE = "too_large"
    ADDS_LAUNCH = "adds_launch"


@dataclass(frozen=True)
class Refusal:
    """Why a function is left to other rules. It is false, where a `Plan` is true."""

    reason: str
    code: Cause = Cause.UNSUPPORTED

    def __bool__(self) -> bool:
        return False

    def __str__(self) -> str:
        return self.reason

    def to_text(self) -> str:
        """Return a text for an attribute of TVM's, which `from_text` reads back."""
        return f"{self.code.value}: {self.reason}"

    @staticmethod
    def from_text(text: str) -> "Refusal":
        code, _, reason = text.partition(": ")
        return Refusal(reason, Cause(code))


class Declined(Exception):
    """Carries a refusal out of the analysis. It never leaves the package."""

    def __init__(self, code: Cause, reason: str) -> None:
        super().__init__(reason)
        self.refusal = Refusal(reason, code)
