import numpy as np
import pytest
import torch

from sampler.api import GroupRequest, ScoreRequest
from sampler.errors import StartupError
from sampler_kernels.backends import UnsupportedError, select_kernels
from tests.engines import random_tokens, run, start_engine
from tests.tiny import reference, save_tiny

CPU = torch.device("cpu")
PLUGIN = """
from sampler_kernels import experts_ref
from sampler_kernels.backends import MoeBackend, UnsupportedError

calls = []

def build(device, dtype):
    if dtype.itemsize < 4:
        raise UnsupportedError("it needs float32")
    return MoeBackend(experts=lambda *args: calls.append(1) or experts_ref.experts(*args))
"""


@pytest.mark.parametrize(
    ("name", "reason"), [("grouped-mm", "Hopper"), ("deepgemm", "Hopper"), ("trtion", "no such")]
)
def test_a_back_end_that_cannot_run_is_refused_with_those_that_can(name, reason):
    with pytest.raises(
        UnsupportedError, match=f"--moe-backend {name} .*{reason}.*These can:.*torch"
    ):
        select_kernels(CPU, torch.float32, moe=name)


def test_triton_is_refused_on_a_cpu(monkeypatch):
    monkeypatch.setattr("sampler_kernels.launch.interpreted", lambda: False)
    with pytest.raises(UnsupportedError, match=r"needs a GPU\. These can: torch$"):
        select_kernels(CPU, torch.float32, attention="triton")


@pytest.mark.parametrize(
    ("family", "setting", "limit"),
    [
        ("qwen3_next", {"linear_key_head_dim": 24}, "DeltaNet heads only in sizes"),
        ("deepseek_v3", {"kv_lora_rank": 24}, "kv_lora_rank and qk_rope_head_dim only"),
    ],
)
def test_a_shape_that_triton_lacks_is_refused_by_name(family, setting, limit, tmp_path):
    pytest.importorskip("triton")
    save_tiny(tmp_path, family, **setting)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with pytest.raises(StartupError, match=f"{limit}.*--attention-backend torch runs"):
        start_engine(tmp_path, device=device, attention_backend="triton")


def test_another_package_can_add_a_back_end(tmp_path, monkeypatch):
    (tmp_path / "counted_moe.py").write_text(PLUGIN)
    (info := tmp_path / "counted_moe-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: counted-moe\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[moe_sampler.moe_backends]\ncounted = counted_moe:build\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    save_tiny(tmp_path / "model", "mixtral")
    with start_engine(tmp_path / "model", moe_backend="counted") as engine:
        run(engine, ScoreRequest(tokens=[1, 2, 3]))
        assert (engine.status().moe_backend, engine.status().bit_exact) == ("counted", False)
    assert __import__("counted_moe").calls == [1, 1]
    with pytest.raises(StartupError, match="it needs float32"):
        start_engine(tmp_path / "model", moe_backend="counted", dtype="bfloat16")
    with pytest.raises(StartupError, match=r"needs quantized.*which it lacks\. These can: .*torch"):
        start_engine(tmp_path / "model", moe_backend="counted", expert_dtype="fp8")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("moe", "attention", "dtype"),
    [
        ("auto", "auto", "float16"),
        ("grouped-mm", "auto", "bfloat16"),
        ("deepgemm", "auto", "bfloat16"),
        ("torch", "auto", "bfloat16"),
        ("auto", "torch", "bfloat16"),
        ("torch", "torch", "bfloat16"),
    ],
)
def test_every_back_end_is_close_to_transformers_and_only_triton_is_exact(
    moe, attention, dtype, tmp_path
):
    sizes = {}
    if moe == "deepgemm":
        pytest.importorskip("deep_gemm")
        sizes = {"intermediate_size": 64}
    model, prompt = save_tiny(tmp_path, "olmoe", **sizes), random_tokens(70)
    options = {"moe_backend": moe, "attention_backend": attention, "dtype": dtype}
    with start_engine(
        tmp_path, device="cuda", max_running=4, max_step_tokens=16, **options
    ) as engine:
        assert engine.status().bit_exact == (moe == attention == "auto")
        for completion in run(engine, GroupRequest(prompt=prompt, seed=0, n=3, max_new_tokens=40)):
            expected = reference(model, prompt + completion.token_ids.tolist()).logprobs[-40:]
            assert np.abs(completion.logprobs - expected).mean() < 0.03


@pytest.mark.gpu
def test_deepgemm_refuses_sizes_that_it_lacks_at_start_up(tmp_path):
    pytest.importorskip("deep_gemm")
    save_tiny(tmp_path, "olmoe")
    with pytest.raises(StartupError, match=r"deepgemm needs .* multiples of 64.* 64 and 48"):
        start_engine(tmp_path, device="cuda", dtype="bfloat16", moe_backend="deepgemm")
