import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import sampler_kernels

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "arch", "shared_kib"), [("cuda", "90", 227), ("hip", "gfx942", 64)]
)
def test_every_kernel_compiles_and_fits(backend, arch, shared_kib):
    sources = "".join(
        path.read_text() for path in Path(sampler_kernels.__file__).parent.glob("*.py")
    )
    launched = set(re.findall(r"\blaunch\(\s*(_\w+),", sources))
    command = [sys.executable, "-m", "tests.kernels.cross_compile", backend, arch]
    env = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    shared_bytes = json.loads(done.stdout)
    assert set(shared_bytes) == launched and len(launched) >= 12
    assert max(shared_bytes.values()) <= shared_kib * 1024
