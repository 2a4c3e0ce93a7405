"""Changes another module's attributes, or the environment, until a block ends."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def with_attributes(owner: object, **values: object) -> Iterator[None]:
    originals = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(originals)


@contextmanager
def with_environment(**values: str) -> Iterator[None]:
    originals = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(originals)
