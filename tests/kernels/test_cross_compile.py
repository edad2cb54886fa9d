import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import sampler_kernels
from tests.kernels.targets import TARGETS
from tests.processes import environment

pytest.importorskip("triton")


def compile_in_a_process(module, *arguments):
    command = [sys.executable, "-m", f"tests.kernels.{module}", *arguments]
    env = environment(TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="")
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "arch", "shared_kib"), [("cuda", "90", 227), ("hip", "gfx942", 64)]
)
def test_every_kernel_compiles_and_fits(backend, arch, shared_kib):
    sources = "".join(
        path.read_text() for path in Path(sampler_kernels.__file__).parent.glob("*.py")
    )
    launched = set(re.findall(r"\blaunch\(\s*(_\w+),", sources))
    launched -= set() if arch == "90" else {"_attend_latents"}
    shared_bytes = json.loads(compile_in_a_process("cross_compile", backend, arch))
    assert set(shared_bytes) == launched and len(launched) >= 12
    assert max(shared_bytes.values()) <= shared_kib * 1024


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_the_real_models_tiles_compile_and_fit(name):
    gpu = TARGETS[name].gpu
    kernels = [json.loads(line) for line in compile_in_a_process("real_shapes", name).splitlines()]
    for kernel, shared_bytes, tensor_columns, assumed_columns in kernels:
        assert shared_bytes <= gpu.shared_bytes, kernel
        assert tensor_columns <= assumed_columns <= gpu.tensor_columns, kernel
    assert len(kernels) > 40
    assert any(kernel[2] for kernel in kernels) == bool(gpu.tensor_columns)
