"""The errors for a model that TVM's importers cannot read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import tvm

_WHOSE_LIMIT = "The limit is TVM's, not tvm_norm_rule's."


class Mistranslated(NotImplementedError):
    """A converter's result would not be the model's."""


def no_converter(operators: str, remedy: str = "") -> Exception:
    """Return the error for operators that the importer does not know."""
    cause = f"The model is not supported, as TVM's importer has no converter for {operators}."
    return tvm.error.OpNotImplemented(f"{cause} {_WHOSE_LIMIT} {remedy}".strip())


@contextmanager
def naming(operator: Callable[[], str]) -> Iterator[None]:
    """Put the operator's name into an error of its converter. The error keeps its type."""
    try:
        yield
    except Exception as error:  # converters raise every kind, assertions too
        if _WHOSE_LIMIT not in str(error):  # or it is from within a branch, and has a name
            error.args = (f"TVM's importer cannot convert {operator()}. {_WHOSE_LIMIT} {error}",)
        raise
