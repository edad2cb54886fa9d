"""Python processes that start at once, as forks of one that has imported the heavy libraries.

In a fork, `subprocess.Popen` forks too, so a server's ranks and replicas start as quickly as it
does. All are children of the fork server, and `children` tells which process asked for which.

A fork skips the interpreter's start and its finalization, has the fork server's hash seed, and has
read the environment variables that libraries read on import. A test of any of those starts a
`Plain` process instead, whose own children are plain too.
"""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from multiprocessing import Pipe
from pathlib import Path
from subprocess import Popen as Plain
from threading import Lock

import psutil
import torch

ROOT = Path(__file__).parent.parent

requests = None
"""The socket to the fork server, which a fork is given."""


def environment(**variables: str) -> dict[str, str]:
    """For a child process that imports this checkout, installed or not."""
    paths = [ROOT, ROOT / "kernels", ROOT / "protos", os.environ.get("PYTHONPATH")]
    inherited = {name: value for name, value in os.environ.items() if name != "MOE_SAMPLER_TOKEN"}
    pythonpath = os.pathsep.join(str(path) for path in paths if path)
    return {"OMP_NUM_THREADS": "1", **inherited, "PYTHONPATH": pythonpath, **variables}


def start_python(*arguments, env=None, plain=False, **streams):
    """Runs `python -m MODULE ...` or `python -c CODE ...`, as a fork unless `plain`.

    `env` adds environment variables. `streams` are those of Popen, in text mode.
    """
    command = [sys.executable, *map(str, arguments)]
    return (Plain if plain else Fork)(command, env=environment(**env or {}), text=True, **streams)


def run_python(*arguments, **options):
    """The exit status, stdout and stderr of `start_python`."""
    with start_python(*arguments, **options, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        try:
            output = run.communicate(timeout=300)
        finally:
            run.kill()
    return subprocess.CompletedProcess(run.args, run.returncode, *output)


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


def _is_python(process: psutil.Process) -> bool:
    """Triton's compilers are children too, for a moment."""
    try:
        return process.exe() == psutil.Process().exe()
    except psutil.NoSuchProcess:
        return False


def children(process) -> list[psutil.Process]:
    """The running Python processes that `process` has started, oldest first."""
    if not getattr(process, "forked", False):
        found = filter(_is_python, psutil.Process(process.pid).children(recursive=True))
        return sorted(found, key=lambda child: (child.create_time(), child.pid))
    with _request("children", process.pid) as connection:
        return [psutil.Process(pid) for pid in connection.recv()]


class Fork(Plain):
    """Forks a command that is `python -m` or `python -c`, and starts any other as usual."""

    forked = False

    def _execute_child(self, *given):
        command, folder, env, pipes = given[0], given[5], given[6], given[10:16]
        words = [str(word) for word in command if word not in ("-u", "-B")]
        is_python = words[:2] in ([sys.executable, "-m"], [sys.executable, "-c"])
        # CUDA does not survive a fork, and importing a library may be enough to start it.
        if not is_python or torch.cuda.is_available():
            return super()._execute_child(*given)
        stdin, _, _, stdout, _, stderr = pipes
        streams = [own if own >= 0 else usual for usual, own in enumerate([stdin, stdout, stderr])]
        new_session, process_group = given[-2:]
        own_group = new_session or process_group == 0
        settings = words[1:], dict(env or os.environ), folder or os.getcwd(), own_group
        self._status = _request("fork", os.getpid(), *settings, streams=streams)
        self._close_pipe_fds(*pipes)
        self.pid, self.forked, self._reading = self._status.recv(), True, Lock()

    def poll(self):
        if not self.forked:
            return super().poll()
        with self._reading:
            if self.returncode is None and self._status.poll():
                self.returncode = self._status.recv()
        return self.returncode

    def wait(self, timeout=None):
        if not self.forked:
            return super().wait(timeout)
        if self.returncode is None:
            self._status.poll(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode


def _request(*message, streams=()):
    """Returns the connection on which the fork server answers."""
    start_fork_server()
    ours, theirs = Pipe()
    with theirs:
        socket.send_fds(requests, [b"."], [theirs.fileno(), requests.fileno(), *streams])
    ours.send(message)
    return ours


def start_fork_server(*modules):
    """Unless there is one. It imports `modules` besides those that a sampler needs."""
    global requests
    if requests is None:
        requests, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-m", "tests.fork_server", *modules]
            Plain(command, stdin=theirs, env=environment(), cwd=ROOT)
