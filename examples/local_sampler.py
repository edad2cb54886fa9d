"""A sampler process that lives as long as a `with` block."""

import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def local_sampler(model: str, *flags: str, module: str = "sampler.cli") -> Iterator[str]:
    """Yields the address once the model has loaded."""
    command = [sys.executable, "-m", module, "serve", model, "--port", "0", *flags]
    # By default SIGTERM skips `finally`, and the sampler would keep its GPU.
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            for line in process.stdout:
                if line.startswith("Serving "):
                    yield line.split()[-1]
                    return
            raise RuntimeError(f"the sampler exited with status {process.wait()}: see above")
        finally:
            process.terminate()
            process.communicate()
            signal.signal(signal.SIGTERM, previous)
