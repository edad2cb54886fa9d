"""A process that imports the heavy libraries once, and then forks Python processes on request.

Its stdin is a socket that all clients share, and it ends when the last of them has. A request is
one byte that carries descriptors: a connection, the clients' end of that socket, and the new
process's three streams. The command comes over the connection, and the pid and exit status go back.
"""

import atexit
import gc
import importlib
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection

from tests import processes
from tests.interpreter import speed_up_interpreter

PRELOADED = [
    "sampler.cli.serve",
    "sampler.engine.core",
    "sampler.serving.placement",
    "trainer_bridge",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.qwen3_moe.modeling_qwen3_moe",
    "rich._emoji_codes",
    "rich.progress",
    "pytest",
]


def serve():
    """Returns only in a fork, with the arguments of `become`."""
    clients, parents = {}, {}  # Of the forks that are running, by pid.
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            while clients and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                with clients.pop(pid) as client, suppress(ConnectionError):
                    client.send(os.waitstatus_to_exitcode(status))
            if not select.select([requests], [], [], 0.02)[0]:
                continue
            message, descriptors, *_ = socket.recv_fds(requests, 1, 5)
            if not message:
                os._exit(0)
            client = Connection(descriptors.pop(0))
            with suppress(ConnectionError, EOFError):  # The client may be killed at any moment.
                wish, parent, *settings = client.recv()
                if wish == "children":
                    client.send([pid for pid in clients if parents[pid] == parent])
                elif pid := os.fork():
                    clients[pid], parents[pid] = client, parent
                    client.send(pid)
                else:
                    for connection in client, *clients.values():
                        connection.close()
                    return *descriptors, *settings
            for descriptor in descriptors:
                os.close(descriptor)


def become(requests, stdin, stdout, stderr, arguments, env, folder, own_group):
    if own_group:
        os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number, descriptor in enumerate([stdin, stdout, stderr]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    processes.requests = socket.socket(fileno=requests)
    gc.enable()

    def skip_finalization():
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(status)

    status = 1
    atexit.register(skip_finalization)  # After the handlers that the command registers.
    try:
        run(*arguments)
        status = 0
    except SystemExit as exit:
        status = 1 if isinstance(exit.code, str) else exit.code or 0
        raise


def run(mode, target, *arguments):
    sys.argv = [mode, *arguments]
    if mode == "-c":
        exec(target, {"__name__": "__main__"})
        return
    warnings.filterwarnings("ignore", ".* found in sys.modules")  # It has been preloaded.
    runpy.run_module(target, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It outlives Ctrl-C, to report on its forks.
    gc.disable()
    subprocess.Popen = processes.Fork
    for name in PRELOADED + sys.argv[1:]:
        with suppress(ImportError):  # Left to the fork that needs it.
            importlib.import_module(name)
    speed_up_interpreter()
    gc.freeze()  # A collection would copy every page that a fork shares with this process.
    gc.set_threshold(20_000)  # At the default of 700, collections take 4% of the tests' time.
    become(*serve())
