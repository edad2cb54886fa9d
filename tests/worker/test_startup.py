"""A machine that cannot run the kernels is explained in one line. Stand-ins play its faults."""

import logging
import subprocess
import warnings

import pytest
import torch
from triton.runtime.driver import DriverConfig

from sampler.api import GroupRequest
from sampler.errors import StartupError
from sampler.model.decoder import Decoder
from sampler.worker.startup import choose_device, explained
from sampler_kernels.backends import select_kernels
from tests.engines import run, start_engine
from tests.tiny import save_tiny

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020)."
NO_COMPILER = RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("name", ["auto", "cuda"])
@pytest.mark.parametrize("has_warned", [False, True])
def test_an_old_driver_is_named_and_never_means_the_cpu(monkeypatch, name, has_warned):
    def is_available():
        if not has_warned:
            warnings.warn(f"CUDA initialization: {TOO_OLD}", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "init", raising(RuntimeError(f"{TOO_OLD}\nA C++ stack")))
    with pytest.raises(StartupError, match=r"^.*too old \(found version 12020\)\.$"):
        choose_device(name)
    assert choose_device("cpu").type == "cpu"


@pytest.mark.parametrize("cause", ["Found no NVIDIA driver", "No CUDA GPUs are available"])
def test_without_a_gpu_the_log_names_the_cpu_and_the_cause(monkeypatch, caplog, tmp_path, cause):
    save_tiny(tmp_path, "mixtral")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", raising(RuntimeError(cause)))
    with caplog.at_level(logging.INFO, "sampler"), start_engine(tmp_path, device="auto"):
        assert cause in caplog.text and "computes on cpu" in caplog.text


@pytest.mark.parametrize(
    "error", [NO_COMPILER, FileNotFoundError("cc"), subprocess.CalledProcessError(1, ["gcc"])]
)
def test_a_triton_that_cannot_compile_c_is_named(monkeypatch, error):
    monkeypatch.setattr("sampler_kernels.launch.interpreted", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(DriverConfig, "active", property(raising(error)))
    with (
        pytest.raises(StartupError, match=r"^.*takes a C compiler.*These can: torch$"),
        explained(),
    ):
        select_kernels(torch.device("cuda"), torch.bfloat16)


def test_so_is_one_that_finds_out_at_warm_up():
    with pytest.raises(StartupError, match="needs a C compiler"), explained():
        raise NO_COMPILER


@pytest.mark.gpu
def test_running_out_of_memory_in_a_graph_capture_leaves_the_gpu_usable(tmp_path, monkeypatch):
    def logits(*args):
        if torch.cuda.is_current_stream_capturing():
            torch.empty(2**40, device="cuda")
        return usual(*args)

    save_tiny(tmp_path, "qwen3_moe")
    usual, options = Decoder.logits, {"device": "cuda", "dtype": "bfloat16", "max_step_tokens": 16}
    monkeypatch.setattr(Decoder, "logits", logits)
    with pytest.raises(StartupError, match="too little memory"):
        start_engine(tmp_path, **options)
    monkeypatch.undo()
    with start_engine(tmp_path, **options) as engine:
        [completion] = run(engine, GroupRequest(prompt=[1, 2, 3], seed=0, max_new_tokens=4))
    assert len(completion.token_ids) == 4
