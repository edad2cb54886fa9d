"""Both kinds of attention parallelism, on two NCCL ranks that share a card, against one rank."""

import numpy as np
import pytest

from tests.checks import assert_same_bits
from tests.engines import random_tokens
from tests.parallel.cases import (
    KINDS_OF_ATTENTION,
    PROMPTS,
    cli,
    flat,
    generate,
    generating,
    live_plan,
    move,
)
from tests.servers import serve
from tests.tiny import save_tiny, tiny_model
from trainer_bridge import SamplerClient

pytestmark = pytest.mark.gpu

SHAPE = {"num_experts_per_tok": 4}  # With more than two terms, the order of a sum can show.
COMMON = "--dtype", "bfloat16", "--kv-tokens", 16384, "--max-running", 16
COMMON += "--max-step-tokens", 2048
TWO = "--device", "cuda:0,0", "--expert-parallel", 2, "--max-experts", 64
FAMILIES = [
    pytest.param(x, marks=pytest.mark.xdist_group(f"ranks-{x}")) for x in KINDS_OF_ATTENTION
]


def outcomes(client):
    """The lone prompt leaves a rank without rows, and its prefill is too large for a graph."""
    options = {"n": 3, "max_new_tokens": 4, "seed": 1, "routes": True}
    return [
        *generate(client, max_new_tokens=12, top_p=0.9),
        *generate(client, max_new_tokens=20, temperature=0),
        *generate(client, max_new_tokens=20, temperature=0),  # Drafted from the call before.
        *flat(client.generate([random_tokens(1700)], **options)),
    ]


@pytest.mark.parametrize(("mode", "drafts"), [("replicated", 3), ("data", 3), ("data", "auto")])
@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_placements_a_sync_and_sleep_give_the_bits_of_one_rank(
    tmp_path, family, mode, drafts
):
    save_tiny(tmp_path, family, **SHAPE)
    flags = *COMMON, *TWO, "--attention-parallel", mode, "--draft-tokens", drafts
    with (
        serve(tmp_path, *COMMON, "--device", "cuda", "--draft-tokens", 0, wait=False) as single,
        serve(tmp_path, *flags) as ranks,
        SamplerClient(single.address) as one,
        SamplerClient(ranks.address) as two,
    ):
        single.wait_for_log("Serving ")
        expected = outcomes(one)
        assert_same_bits(outcomes(two), expected)
        status = two.status()
        assert status.bit_exact and (drafts == "auto" or status.accepted_tokens)
        assert status.kv_tokens == one.status().kv_tokens * (2 if mode == "data" else 1)

        shape = np.shape(live_plan(ranks, tmp_path))
        for plan in np.ones(shape, int), np.random.default_rng(0).integers(2, size=shape):
            with generating(two):
                assert move(ranks, tmp_path, plan.tolist()) == 0
            assert_same_bits(outcomes(two), expected)

        for client in one, two:
            client.sync_weights(tiny_model(family, seed=1, **SHAPE))
        two.sleep()
        two.wake()
        assert_same_bits(outcomes(two), outcomes(one))
        for score, other in zip(two.score(PROMPTS[1:]), one.score(PROMPTS[1:]), strict=True):
            assert score.logprobs.tobytes() == other.logprobs.tobytes()

        assert cli(ranks, "profile", "--out", tmp_path / "p", "--tokens", 8, "--seconds", 0.1) == 0
        assert_same_bits(generate(two), generate(one))
