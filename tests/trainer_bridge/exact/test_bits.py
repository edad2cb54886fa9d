"""The trainer's log-probabilities are those of a real sampler, bit for bit."""

from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch

from tests.engines import random_tokens
from tests.servers import serve
from tests.tiny import SLOW_FAMILIES, save_tiny, sizes_for
from tests.trainer_bridge.exact.cases import VARIED, differentiate, exact, with_lora
from tests.trainer_bridge.rollouts import route_shape
from trainer_bridge import SamplerClient, collate, make_exact, replay_routes

TRITON = ("--moe-backend", "triton", "--attention-backend", "triton")

SMALL_STEPS = "--kv-tokens", 16384, "--max-step-tokens", 512, "--max-running", 16
"""Fewer kernels to compile, and fewer graphs to capture."""


def assert_same_bits(logprobs, expected):
    differing = logprobs != expected
    assert not differing.any(), (differing.sum(), (logprobs - expected).abs().max())


def train_and_compare(client, model, prompts, layouts, **settings):
    """A step and a sync for each layout; then the last routes, forced on the newest weights."""
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    has_experts = "experts" in route_shape(model)
    for seed, layout in enumerate(layouts):
        # Not the last batch, which is compared with `score`, and that never truncates.
        cut = {"top_p": 0.8, "top_k": 50} if seed == len(layouts) - 2 else {}
        groups = client.generate(
            prompts, seed=seed, routes=has_experts, ignore_eos=True, **settings, **cut
        )
        rollouts = [rollout for group in groups for rollout in group]
        batch = collate(rollouts, layout=layout).to(model.device)
        assert_same_bits(differentiate(model, batch, exact)[0], batch.logprobs)
        optimizer.step()
        client.sync_weights(model)

    sequences = [[*r.prompt_ids, *r.token_ids] for r in rollouts]
    routes = [r.routes for r in rollouts] if has_experts else None
    scores = client.score(sequences, temperature=settings["temperature"], routes=routes)
    scored = [s.logprobs[-len(r.token_ids) :] for s, r in zip(scores, rollouts, strict=True)]
    replay = replay_routes(model, batch.routes) if has_experts else nullcontext()
    with torch.no_grad(), replay as choices:
        logprobs = exact(model, batch)[batch.completion_mask].cpu()
    if has_experts:
        assert (choices.sort().values != batch.routes.sort().values)[batch.routes >= 0].any()
    assert_same_bits(logprobs, torch.from_numpy(np.concatenate(scored)))


@contextmanager
def serve_exactly(folder, model, *flags):
    """A client of a Triton sampler, with `model` in exact mode as that sampler's status asks."""
    with serve(folder, *TRITON, *flags) as server, SamplerClient(server.address) as client:
        status = client.status()
        make_exact(model, dtype=getattr(torch, status.dtype), expert_dtype=status.expert_dtype)
        yield client


@pytest.mark.parametrize("expert_dtype", ["auto", pytest.param("bf12", marks=pytest.mark.slow)])
def test_interpreted_kernels_agree_with_float32_masters(interpreter, tmp_path, expert_dtype):
    model = save_tiny(tmp_path, "granitemoe", num_hidden_layers=1, **sizes_for(expert_dtype))
    flags = "--dtype", "float16", "--expert-dtype", expert_dtype, "--kv-tokens", 512
    with serve_exactly(tmp_path, model, *flags) as client:
        prompts = [random_tokens(2), random_tokens(6)]
        train_and_compare(client, model, prompts, ["left"], max_new_tokens=3, temperature=0.7)


@pytest.mark.slow
def test_interpreted_kernels_agree_for_a_dense_model_with_a_window(interpreter, tmp_path):
    model = save_tiny(tmp_path, "mistral", num_hidden_layers=1, sliding_window=4)
    with serve_exactly(tmp_path, model, "--dtype", "float16", "--kv-tokens", 512) as client:
        train_and_compare(
            client, model, [random_tokens(6)], ["left"], max_new_tokens=3, temperature=1
        )


@pytest.mark.slow
def test_interpreted_kernels_agree_for_deltanet_across_a_chunks_edge(interpreter, tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    model = save_tiny(tmp_path, "qwen3_5_moe_text", **layers, **heads)
    with serve_exactly(tmp_path, model, "--dtype", "float16", "--kv-tokens", 1024) as client:
        prompts = [random_tokens(2), random_tokens(14)]
        train_and_compare(
            client, model, prompts, ["packed"], n=2, max_new_tokens=[2, 5], temperature=1
        )


@pytest.mark.slow
def test_interpreted_kernels_agree_for_latent_attention(interpreter, tmp_path):
    model = save_tiny(tmp_path, "glm4_moe_lite", num_hidden_layers=2)
    with serve_exactly(tmp_path, model, "--dtype", "float16", "--kv-tokens", 512) as client:
        prompts = [random_tokens(2), random_tokens(9)]
        train_and_compare(client, model, prompts, ["packed"], max_new_tokens=4, temperature=1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "expert_dtype"),
    [
        *((family, "auto") for family in (*VARIED, *SLOW_FAMILIES)),
        ("qwen3_moe", "fp8"),
        ("gpt_oss", "fp8"),
        ("qwen3_moe", "bf12"),
        ("qwen3_moe", "mxfp4"),
    ],
)
def test_families_and_formats_agree_across_a_step_and_sync(tmp_path, family, expert_dtype):
    model = save_tiny(tmp_path, family).cuda().train()
    flags = ("--device", "cuda", "--dtype", "bfloat16", "--expert-dtype", expert_dtype)
    with serve_exactly(tmp_path, model, *flags, *SMALL_STEPS) as client:
        prompts = [random_tokens(length) for length in (1, 63, 300)]
        settings = {"n": 2, "max_new_tokens": [150, 70, 250], "temperature": 0.7}
        train_and_compare(client, model, prompts, ["left", "packed"], **settings)


@pytest.mark.gpu
def test_every_layout_agrees_across_steps_and_syncs(tmp_path):
    model = save_tiny(tmp_path, "qwen2_moe").cuda().train()
    model.gradient_checkpointing_enable()
    flags = ("--device", "cuda", "--dtype", "bfloat16", *SMALL_STEPS)
    with serve(tmp_path, *flags) as server, SamplerClient(server.address) as client:
        undo = make_exact(model, dtype=torch.bfloat16)
        prompts = [random_tokens(length) for length in (1, 2, 63, 300)]
        settings = {"n": 2, "max_new_tokens": [1, 299, 70, 250], "temperature": 0.7}
        train_and_compare(client, model, prompts, ["right", "left", "packed"], **settings)

        undo.close()
        adapted = with_lora(model.bfloat16())
        client.sync_weights(adapted)
        make_exact(adapted)
        train_and_compare(client, adapted, prompts, ["packed"], **settings)
