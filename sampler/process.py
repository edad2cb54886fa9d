"""How a server's processes start, and how its ranks and replicas end with it. Imports no torch."""

import gc
import logging
import os
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sampler.messages import pack, stream_reader


def start_child(
    command: Sequence[str], settings: object, **options: Any
) -> subprocess.Popen[bytes]:
    """`settings` go over a pipe, since other users can read a command line."""
    # In a process group of its own: Ctrl-C is for the parent, which needs it while it drains.
    child = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0, **options)
    assert child.stdin
    child.stdin.write(pack(settings))
    child.stdin.flush()
    return child


def follow_parent(clean_up: Callable[[Any], None] = lambda settings: None) -> Any:
    """Returns the child's settings. From here on it ends when its parent does, in whatever way."""
    settings = stream_reader(open(0, "rb", buffering=0, closefd=False)).unpack()  # noqa: SIM115

    def wait() -> None:
        os.read(0, 1)  # Nothing more is written, so this returns when the pipe closes.
        clean_up(settings)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
    return settings


def configure_logging(prefix: str = "") -> None:
    logging.basicConfig(format=f"%(asctime)s {prefix}%(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("sampler").setLevel(logging.INFO)


@contextmanager
def without_collections() -> Iterator[None]:
    """For importing torch and transformers, which the collector would walk again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
