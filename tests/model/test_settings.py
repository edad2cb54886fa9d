"""Settings beyond each family's usual ones, against transformers, in the test's own process."""

import numpy as np
import pytest

from sampler.api import GroupRequest, Sampling, ScoreRequest
from tests.engines import all_routes, random_tokens, run, start_engine
from tests.tiny import assert_same_routes, reference, save_tiny

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ALPHA = {"rope_type": "dynamic", "factor": 1.0, "alpha": 1000.0, "rope_theta": 1e4}
WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
CASES = {
    **{f"{name}-window": (name, WINDOW) for name in ("mixtral", "qwen2_moe", "qwen3", "qwen3_moe")},
    "qwen2.5": ("qwen2", {"use_sliding_window": False, "tie_word_embeddings": True}),
    "mistral-nemo": ("mistral", {"sliding_window": None, "head_dim": 8}),
    "alpha-rope": ("hunyuan_v1_moe", {"rope_parameters": ALPHA, "moe_topk": [3, 3]}),
    "plain-glm": (
        "glm4_moe",
        {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "use_qk_norm": False},
    ),
    "maverick": (
        "llama4_text",
        {
            "num_experts_per_tok": 1,
            "use_qk_norm": False,
            "attn_temperature_tuning": False,
            "rope_parameters": LLAMA3 | {"rope_theta": 1e4},
        },
    ),
    "yarn": ("qwen3_moe", {"rope_parameters": YARN | {"rope_theta": 1e4}}),
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 1e4}}),
    "linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "odd-sizes": (
        "qwen3_moe",
        {
            "num_experts": 60,
            "num_experts_per_tok": 6,
            "head_dim": 80,
            "num_attention_heads": 7,
            "num_key_value_heads": 1,
        },
    ),
}


def check_against_transformers(engine, model, lengths, new_tokens=12, tolerance=1e-3):
    prompts = [random_tokens(length) for length in lengths]
    greedy = Sampling(temperature=0)
    requests = [
        GroupRequest(
            prompt=prompt, seed=0, n=2, max_new_tokens=new_tokens, sampling=greedy, routes=True
        )
        for prompt in prompts
    ]
    for completion in run(engine, *requests):
        prompt = prompts[completion.request_index]
        tokens = prompt + completion.token_ids.tolist()
        expected = reference(model, tokens)
        assert (
            completion.token_ids.tolist()
            == expected.logits[len(prompt) - 1 : -1].argmax(-1).tolist()
        )
        np.testing.assert_allclose(
            completion.logprobs, expected.logprobs[-new_tokens:], atol=tolerance
        )
        assert_same_routes(all_routes(completion), expected)
    (score,) = run(engine, ScoreRequest(tokens=tokens))
    np.testing.assert_allclose(score.logprobs, expected.logprobs, atol=tolerance)
    assert_same_routes(all_routes(score), expected)


@pytest.mark.parametrize("case", CASES)
def test_greedy_tokens_logprobs_and_routes_match_transformers(case, tmp_path):
    family, overrides = CASES[case]
    model = save_tiny(tmp_path, family, **overrides)
    with start_engine(tmp_path, max_step_tokens=100) as engine:
        check_against_transformers(engine, model, lengths=[1, 60, 64, 270])


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["odd-sizes", "plain-glm", "maverick", "qwen3_moe-window"])
def test_the_triton_path_matches_transformers_on_a_gpu(case, tmp_path):
    family, overrides = CASES[case]
    model = save_tiny(tmp_path, family, **overrides)
    with start_engine(tmp_path, device="cuda", dtype="float32", max_running=16) as engine:
        assert engine.status().bit_exact
        check_against_transformers(engine, model, lengths=[1, 60, 64, 270, 600])


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen2_moe", {}),
        ("gpt_oss", {"sliding_window": 4}),
        pytest.param("mistral", {"sliding_window": 4}, marks=pytest.mark.slow),
    ],
)
def test_the_triton_path_matches_transformers_in_the_interpreter(
    family, overrides, tmp_path, interpreter
):
    model = save_tiny(tmp_path, family, num_hidden_layers=2, **overrides)
    with start_engine(tmp_path, moe_backend="triton", attention_backend="triton") as engine:
        check_against_transformers(engine, model, lengths=[9], new_tokens=3)
