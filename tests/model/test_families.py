"""Every family, in a real server, against transformers. Prompts outgrow every window."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.checks import assert_same_bits
from tests.engines import random_tokens
from tests.parallel.cases import move
from tests.servers import serve
from tests.tiny import (
    FAMILIES,
    SLOW_FAMILIES,
    assert_same_routes,
    reference,
    save_tiny,
    sizes_for,
    tiny_model,
    with_rounded_experts,
)
from trainer_bridge import SamplerClient, replay_routes

PROMPTS = [random_tokens(length) for length in (1, 60, 64, 270, 600)]
FLAGS = ("--kv-tokens", 16384, "--max-step-tokens", 100, "--max-running", 16)
GPU = pytest.mark.gpu
CASES = [
    pytest.param(case, marks=[pytest.mark.slow] * (case in SLOW_FAMILIES))
    for case in (*FAMILIES, "qwen3_moe+fp8", "llama4_text+fp8", "qwen3_moe+bf12")
]
CASES += [pytest.param("qwen3_moe+mxfp4", marks=pytest.mark.slow)]


def generate(client, prompts=PROMPTS, temperature=0):
    options = {"n": 2, "max_new_tokens": 12, "seed": 0, "ignore_eos": True, "routes": True}
    return [
        r for group in client.generate(prompts, temperature=temperature, **options) for r in group
    ]


def assert_serves(client, model, prompts=PROMPTS):
    if (status := client.status()).expert_dtype != status.dtype:
        model = with_rounded_experts(model, status.expert_dtype)
    reference_of = cache(partial(reference, model))  # A group's greedy samples are alike.
    for rollout in generate(client, prompts):
        tokens = rollout.prompt_ids + rollout.token_ids
        expected = reference_of(tuple(tokens))
        assert rollout.token_ids == expected.logits[-13:-1].argmax(-1).tolist()
        np.testing.assert_allclose(rollout.logprobs, expected.logprobs[-12:], atol=1e-3)
        assert_same_routes(rollout.routes, expected)
    (score,) = client.score([tokens])
    np.testing.assert_allclose(score.logprobs, expected.logprobs, atol=1e-3)
    return model, rollout


def assert_replays(client, model, rollout):
    """Routes that other weights chose give the same result on both sides, and a different one."""
    tokens = rollout.prompt_ids + rollout.token_ids
    (score,) = client.score([tokens], routes=[rollout.routes])
    routes = np.concatenate([rollout.routes, np.full_like(rollout.routes[:1], -1)])
    with replay_routes(model, torch.from_numpy(routes)[None]):
        replayed = reference(model, tokens).logprobs
    np.testing.assert_allclose(score.logprobs, replayed, atol=1e-3)
    assert abs(replayed - reference(model, tokens).logprobs).max() > 0.01


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize("case", CASES)
def test_rollouts_sync_and_replay_match_transformers(case, device, tmp_path):
    family, _, expert_dtype = case.partition("+")
    first, second = (save_tiny(tmp_path / str(seed), family, seed) for seed in (0, 1))
    flags = "--device", device, "--dtype", "float32", "--expert-dtype", expert_dtype or "auto"
    with serve(tmp_path / "0", *flags, *FLAGS) as server, SamplerClient(server.address) as client:
        assert client.status().bit_exact == (device == "cuda")
        _, rollout = assert_serves(client, first)

        # Buckets of this size end inside experts and inside their rows.
        client.sync_weights(second, bucket_bytes=4112, delta=True)
        served, _ = assert_serves(client, second, PROMPTS[1:2])
        if rollout.routes.size:
            assert_replays(client, served, rollout)

        for weight in second.parameters():
            weight.data.view(-1)[::97] += 0.1
        client.sync_weights(second, bucket_bytes=4112, delta=True)
        assert client.last_sync.delta
        assert_serves(client, second, PROMPTS[1:2])

        client.sync_weights(load_file(tmp_path / "0" / "model.safetensors"), staging="in_place")
        assert_serves(client, first, PROMPTS[1:2])


def shuffled_plan(model, rollout):
    experts, (_, layers, _) = model.config.num_local_experts, rollout.routes.shape
    return [
        np.random.default_rng(layer).permutation(np.arange(experts) % 2).tolist()
        for layer in range(layers)
    ]


@pytest.mark.parametrize(
    "expert_dtype",
    ["fp8", *(pytest.param(name, marks=pytest.mark.slow) for name in ("bf12", "mxfp4"))],
)
def test_biases_and_scales_move_with_their_experts_and_survive_sleep(expert_dtype, tmp_path):
    sizes = sizes_for(expert_dtype)
    first, second = save_tiny(tmp_path, "gpt_oss", **sizes), tiny_model("gpt_oss", 1, **sizes)
    flags = "--expert-parallel", 2, "--expert-dtype", expert_dtype, *FLAGS
    with serve(tmp_path, *flags) as server, SamplerClient(server.address) as client:
        _, rollout = assert_serves(client, first, PROMPTS[1:2])
        assert move(server, tmp_path, shuffled_plan(first, rollout)) == 0
        client.sleep()
        client.wake()
        assert_serves(client, first, PROMPTS[1:2])
        client.sync_weights(second, bucket_bytes=20_016)
        assert_serves(client, second, PROMPTS[1:2])


@GPU
@pytest.mark.parametrize("case", ["gpt_oss+fp8", "glm4_moe", "llama4_text", "hunyuan_v1_moe"])
def test_placement_changes_no_bit(case, tmp_path):
    family, _, expert_dtype = case.partition("+")
    save_tiny(tmp_path, family)
    model = tiny_model(family, seed=1)
    flags = "--dtype", "bfloat16", "--expert-dtype", expert_dtype or "auto", *FLAGS
    with (
        serve(tmp_path, *flags, "--device", "cuda:0,0", "--expert-parallel", 2, wait=False) as two,
        serve(tmp_path, *flags, "--device", "cuda") as one,
        SamplerClient(one.address) as single,
        SamplerClient(two.address) as split,
    ):
        for client in single, split:
            client.sync_weights(model)
        expected = generate(single, temperature=1)
        assert move(two, tmp_path, shuffled_plan(model, expected[0])) == 0
        assert_same_bits(generate(split, temperature=1), expected)
