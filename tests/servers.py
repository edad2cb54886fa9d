"""Real sampler processes for tests."""

import http.client
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parent.parent
CLI = (sys.executable, "-m", "sampler.cli")


@dataclass
class Server:
    process: subprocess.Popen
    log_path: Path
    address: str = ""

    @property
    def log(self) -> str:
        """All that the process has written so far, to stdout and stderr."""
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, pattern: str, timeout: float = 300) -> re.Match:
        deadline = time.monotonic() + timeout
        while True:
            exited = self.process.poll() is not None
            if match := re.search(pattern, self.log):
                return match
            if exited or time.monotonic() > deadline:
                raise AssertionError(f"The server never wrote {pattern!r}:\n{self.log}")
            time.sleep(0.05)

    def metrics(self) -> dict[tuple[str, ...], float]:
        """By short name and label values."""
        port = int(self.wait_for_log(r"Metrics at http://127.0.0.1:(\d+)")[1])
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/metrics")
            page = connection.getresponse().read().decode()
        return {
            (sample.name.removeprefix("moe_sampler_"), *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(page)
            for sample in family.samples
        }


def patched(code):
    """The command line, after `code` has planted a fault."""
    return sys.executable, "-c", f"{code}\nfrom sampler.cli.main import main\nexit(main())"


def environment(**variables: str) -> dict[str, str]:
    """For a child process that imports this checkout, installed or not."""
    paths = [ROOT, ROOT / "kernels", ROOT / "protos", os.environ.get("PYTHONPATH")]
    inherited = {name: value for name, value in os.environ.items() if name != "MOE_SAMPLER_TOKEN"}
    pythonpath = os.pathsep.join(str(path) for path in paths if path)
    return {"OMP_NUM_THREADS": "1", **inherited, "PYTHONPATH": pythonpath, **variables}


@contextmanager
def serve(model, *flags, env=None, command=CLI, wait=True):
    """Serves `model` on a free loopback port, on the CPU unless `flags` say otherwise.

    `env` adds environment variables. With `wait=False` the model may still be loading.
    """
    arguments = [*command, "serve", model, "--port", 0, "--device", "cpu", *flags]
    with tempfile.NamedTemporaryFile("ab", suffix=".log") as log:
        process = subprocess.Popen(
            [str(argument) for argument in arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment(**(env or {})),
        )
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


def failed_start(*arguments, **variables):
    """The lines that `serve` writes."""
    command = [*CLI, "serve", "--port", "0", *map(str, arguments)]
    env = environment(HF_HUB_OFFLINE="1", **variables)
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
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
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never held"
        time.sleep(0.01)
    return value
