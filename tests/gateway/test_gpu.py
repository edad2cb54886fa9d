"""The same bits over HTTP as over gRPC, and SGLang's update over NCCL, on one card."""

import numpy as np
import pytest

from tests.gateway.cases import (
    MOE_LAYERS,
    PROMPT,
    accepted,
    chat_model,
    finish,
    gateway,
    int32_routes,
    stalled_trainer,
)
from tests.trainer_bridge.sync.test_gpu import nccl_host

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gateway")]

LONG_PROMPT = PROMPT * 8  # Several KV pages.


@pytest.fixture(scope="module")
def new_model(folder):
    (model := chat_model(seed=1)).save_pretrained(folder.parent / "gpu")
    return model


@pytest.fixture(scope="module")
def running(folder):
    pytest.importorskip("fastapi")
    flags = "--device", "cuda", "--dtype", "bfloat16", "--max-running", 8, "--max-step-tokens", 256
    with gateway(folder, *flags, env=nccl_host("sampler")) as served:
        assert served.client.status().bit_exact
        yield served


@pytest.fixture
def gpu(running, model):
    running.http.request("/continue_generation")
    running.client.sync_weights(model, version=1)
    return running


def body(seed=7, tokens=16):
    params = {"max_new_tokens": tokens, "sampling_seed": seed, "ignore_eos": True}
    wanted = {"return_logprob": True, "return_routed_experts": True}
    return {"input_ids": LONG_PROMPT, "sampling_params": params, **wanted}


def over_grpc(gpu, seed=7, tokens=16):
    return gpu.expected(LONG_PROMPT, seed, max_new_tokens=tokens, ignore_eos=True)[0]


def assert_same_bits(result, rollout):
    logprobs, tokens, _ = zip(*result["meta_info"]["output_token_logprobs"], strict=True)
    assert list(tokens) == rollout.token_ids
    assert np.float32(logprobs).tobytes() == rollout.logprobs.tobytes()
    assert np.array_equal(int32_routes(result["meta_info"])[:, MOE_LAYERS], rollout.routes)


def test_requests_that_run_together_have_the_bits_of_lone_grpc_calls(gpu):
    connections = [gpu.http.start("/generate", body(seed)) for seed in range(12)]
    for seed, result in enumerate([accepted(finish(each)) for each in connections]):
        assert_same_bits(result, over_grpc(gpu, seed))


def test_a_pause_changes_no_bit(gpu):
    with gpu.generating("/generate", body(tokens=8000)) as connection:
        gpu.http.post("/pause?mode=keep")
        gpu.wait_until_idle()
        gpu.resume_briefly()
        result = accepted(finish(connection))
    assert_same_bits(result, over_grpc(gpu, tokens=len(result["output_ids"])))


def test_an_update_over_nccl_equals_a_sync(gpu, folder, new_model):
    old, trainer_host = over_grpc(gpu), nccl_host("trainer")
    with stalled_trainer(
        gpu, folder.parent / "gpu", "9", "between", "nccl", trainer_host
    ) as trainer:
        held = gpu.http.start("/generate", body())
        print(file=trainer.stdin, flush=True)
        result = accepted(finish(held))
        assert trainer.wait(60) == 0
    assert result["meta_info"]["weight_version"] == "9" and result["output_ids"] != old.token_ids
    gpu.client.sync_weights(new_model)
    assert_same_bits(result, over_grpc(gpu))


@pytest.mark.parametrize("moment", ["between", "within"])
def test_a_killed_nccl_trainer_leaves_the_old_version_serving(gpu, folder, new_model, moment):
    old, trainer_host = over_grpc(gpu), nccl_host("trainer")
    with stalled_trainer(gpu, folder.parent / "gpu", "9", moment, "nccl", trainer_host) as trainer:
        held = gpu.http.start("/generate", body())
        trainer.kill()
        result = accepted(finish(held))
    assert result["meta_info"]["weight_version"] == "1"
    assert_same_bits(result, old)
