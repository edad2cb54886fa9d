"""Shortens the start of a server's processes."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collections() -> Iterator[None]:
    """For importing torch and transformers, which the collector would walk again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
