"""Python processes that start at once, as forks of one that has imported the heavy libraries.

A fork skips the interpreter's start and its finalization, and has read the environment variables
that libraries read on import. A test of any of those starts a plain process instead.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from tests.interpreter import speed_up_interpreter

ROOT = Path(__file__).parent.parent

_FORKS = multiprocessing.get_context("forkserver")
# Nothing of the product, which the fork server could find in another checkout.
_FORKS.set_forkserver_preload(
    [
        "tests.without_gc",
        "torch",
        "transformers.modeling_utils",
        "transformers.models.auto.modeling_auto",
        "triton.runtime.interpreter",
        "prometheus_client",
        "rich.progress",
        "pytest",
    ]
)


def environment(**variables: str) -> dict[str, str]:
    """For a child process that imports this checkout, installed or not."""
    paths = [ROOT, ROOT / "kernels", ROOT / "protos", os.environ.get("PYTHONPATH")]
    inherited = {name: value for name, value in os.environ.items() if name != "MOE_SAMPLER_TOKEN"}
    pythonpath = os.pathsep.join(str(path) for path in paths if path)
    return {"OMP_NUM_THREADS": "1", **inherited, "PYTHONPATH": pythonpath, **variables}


def start_python(*arguments, env=None, **streams):
    """Runs `python -m MODULE ...` or `python -c CODE ...`.

    `env` adds environment variables. `streams` are those of Popen, in text mode.
    """
    command, env = [sys.executable, *map(str, arguments)], environment(**env or {})
    # CUDA does not survive a fork, and importing a library may be enough to start it.
    if torch.cuda.is_available():
        return subprocess.Popen(command, env=env, text=True, **streams)
    return Fork(command[1:], env, **streams)


def run_ranks(count, module, *arguments):
    """What each rank of a module prints. Its last argument is the rank, and all must succeed."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        ranks = []
        for rank in range(count):
            process = start_python(
                "-m", module, *arguments, rank, env=loopback, stdout=subprocess.PIPE
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [rank.stdout.read() for rank in ranks]
        assert [rank.wait(60) for rank in ranks] == [0] * count
    return outputs


class Fork:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, args, env, stdin=None, stdout=None, stderr=None):
        self.args = args
        self.stdin, child_stdin = _stream(stdin, 0)
        self.stdout, child_stdout = _stream(stdout, 1)
        self.stderr, child_stderr = _stream(stderr, 2)
        streams = child_stdin, child_stdout, child_stderr
        self._process = _FORKS.Process(target=_run, args=(args, env, streams))
        with child_stdin, child_stdout, child_stderr:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for stream in filter(None, [self.stdin, self.stdout, self.stderr]):
            stream.close()
        self.wait()


def _stream(given, number):
    """Our end, if it is a pipe, and the child's. A Connection can carry a descriptor to a fork."""
    if given == subprocess.PIPE:
        read, write = os.pipe()
        if number == 0:
            return os.fdopen(write, "w"), Connection(read)
        return os.fdopen(read), Connection(write)
    if given == subprocess.DEVNULL:
        return None, Connection(os.open(os.devnull, os.O_RDWR))
    return None, Connection(os.dup(given.fileno() if given else number))


def _run(args, env, streams):
    gc.freeze()  # A collection would copy every page that this process shares with its parent.
    gc.enable()
    for number, stream in enumerate(streams):
        with stream:
            os.dup2(stream.fileno(), number)
    sys.stdin = os.fdopen(0)
    os.environ.clear()
    os.environ.update(env)
    speed_up_interpreter()
    mode, *sys.argv = args
    if mode == "-m":
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        exec(sys.argv[0], {"__name__": "__main__"})
