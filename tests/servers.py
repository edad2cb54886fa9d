"""Real sampler processes for tests."""

import http.client
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.processes import children, run_python, start_python

CLI = (sys.executable, "-m", "sampler.cli")
_ports_tried = count()


@dataclass
class Server:
    process: subprocess.Popen
    log_path: Path
    address: str = ""

    @property
    def log(self) -> str:
        """All that the process has written so far, to stdout and stderr."""
        return self.log_path.read_text(errors="replace")

    def print_log(self):
        """Its end, which pytest shows if the test has failed. A closed server has none."""
        if self.log_path.exists():
            print(self.log[-4000:])

    def children(self) -> list[psutil.Process]:
        """Its ranks or replicas, in the order in which they were started."""
        return children(self.process)

    def wait_for_log(self, pattern: str, timeout: float = 300) -> re.Match:
        deadline = time.monotonic() + timeout
        while True:
            exited = self.process.poll() is not None
            if match := re.search(pattern, self.log):
                return match
            if exited or time.monotonic() > deadline:
                raise AssertionError(f"The server never wrote {pattern!r}:\n{self.log}")
            time.sleep(0.02)

    def metric_families(self):
        port = int(self.wait_for_log(r"Metrics at http://127.0.0.1:(\d+)")[1])
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/metrics")
            return list(text_string_to_metric_families(connection.getresponse().read().decode()))

    def metrics(self) -> dict[tuple[str, ...], float]:
        """By short name and label values."""
        return {
            (sample.name.removeprefix("moe_sampler_"), *sample.labels.values()): sample.value
            for family in self.metric_families()
            for sample in family.samples
        }


def patched(code):
    """The command line, after `code` has planted a fault."""
    return (
        sys.executable,
        "-c",
        f"{code}\nfrom sampler.cli.main import main\nraise SystemExit(main())",
    )


@contextmanager
def serve(model, *flags, env=None, command=CLI, plain=False, wait=True):
    """Serves `model` on a free loopback port, on the CPU unless `flags` say otherwise.

    `env` adds environment variables. The process is a fork, which starts at once, unless `plain`
    asks for the command as a user runs it. With `wait=False` the model may still be loading.
    """
    arguments = [str(word) for word in ("serve", model, "--port", 0, "--device", "cpu", *flags)]
    with tempfile.NamedTemporaryFile("ab", suffix=".log") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = start_python(*command[1:], *arguments, env=env, plain=plain, **streams)
        server = Server(process, Path(log.name))
        try:
            announcement = "Serving" if wait else "Loading"
            server.address = server.wait_for_log(rf"{announcement} .* at (\S+:\d+)\n")[1]
            yield server
        except BaseException:
            print(server.log, file=sys.stderr)
            process.kill()
            raise
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


class Shared(ExitStack):
    """A server or engine for many tests, started on first use by entering `start()`.

    A test that ends it, or needs one that is new, calls `close`. The next `get` starts another, so
    such tests may run in any order; the order of the file only saves starts.
    """

    def __init__(self, start):
        super().__init__()
        self._start, self._running = start, None

    def get(self):
        if self._running is None:
            self._running = self.enter_context(self._start())
            self.callback(setattr, self, "_running", None)
        return self._running


def free_port() -> str:
    """Below the ports that the kernel hands out, or any new socket could take it before its use."""
    for _ in range(100):
        port = 10_000 + 100 * (os.getpid() % 199) + next(_ports_tried) % 100
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return str(port)
    raise OSError("all of this process's ports are taken")


def write_certificates(folder: Path) -> None:
    """ca.pem, a new authority; its cert.pem for 127.0.0.1 with key.pem; and those as both.pem."""
    import trustme  # Not at collection, so that the GPU tests run without it.

    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    certificate.private_key_and_cert_chain_pem.write_to_path(folder / "both.pem")


def failed_start(*arguments, plain=False, **variables):
    """The lines that `serve` writes."""
    env = {"HF_HUB_OFFLINE": "1", **variables}
    result = run_python(*CLI[1:], "serve", "--port", 0, *arguments, env=env, plain=plain)
    assert (result.returncode, result.stdout) == (1, "") and "Traceback" not in result.stderr
    return result.stderr.splitlines()


def is_gone(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until_gone(processes):
    wait_until(lambda: all(map(is_gone, processes)))


def wait_until(condition, timeout: float = 60):
    """Polls until `condition()` is true, and returns its value."""
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < timeout, "The condition never held"
        time.sleep(min(0.01 + waited / 20, 0.2))  # Asking a server costs it time too.
    return value
