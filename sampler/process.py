"""How a server's processes start, and how its children end with it. Imports no torch."""

import gc
import logging
import os
import signal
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
    send(child, settings)
    return child


def send(child: subprocess.Popen[bytes], message: object) -> None:
    assert child.stdin
    child.stdin.write(pack(message))
    child.stdin.flush()


def replies(child: subprocess.Popen[bytes]) -> Iterator[Any]:
    """What a child gives to `reply_channel`'s function, until it ends. Its stdout is a pipe."""
    assert child.stdout
    return _messages(child.stdout.fileno())


def follow_parent(
    clean_up: Callable[[Any], None] = lambda settings: None,
    on_message: Callable[[Any], None] = lambda message: None,
) -> Any:
    """Returns the child's settings. From here on it ends when its parent does, in whatever way."""
    messages = _messages(0)
    settings = next(messages)

    def wait() -> None:
        for message in messages:  # Until the pipe closes.
            on_message(message)
        # Needs no GIL, which torch keeps while it waits for a file that `clean_up` has removed.
        signal.alarm(2)
        clean_up(settings)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
    return settings


def reply_channel() -> Callable[[object], object]:
    """Takes over a child's stdout. Whatever libraries print there goes to stderr instead."""
    pipe = os.dup(1)
    os.dup2(2, 1)
    return lambda message: os.write(pipe, pack(message))


def _messages(descriptor: int) -> Iterator[Any]:
    with open(descriptor, "rb", buffering=0, closefd=False) as pipe:
        yield from stream_reader(pipe)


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
