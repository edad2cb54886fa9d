import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.servers import serve
from tests.tiny import MOE_FAMILIES, save_tiny
from trainer_bridge import MismatchWatchdog, SamplerClient, collate, token_logprobs

pytestmark = pytest.mark.filterwarnings("error:sampler and trainer mismatch")
FLAGS = {
    "float32": [],
    "bfloat16": ["--dtype", "bfloat16"],
    "fp8": ["--dtype", "bfloat16", "--expert-dtype", "fp8"],
}
SAMPLING = [{}, {"top_p": 0.7}, {"top_k": 2}, {"temperature": 0.1}, {"temperature": 0}]
CASES = [
    pytest.param((f, p), id=f"{f}-{p}", marks=[pytest.mark.slow] * ((f, p) != ("mixtral", "fp8")))
    for f in MOE_FAMILIES
    for p in FLAGS
]
FLAGS["bf12"] = ["--expert-dtype", "bf12"]  # In a float32 model, where it rounds the most.
FLAGS["mxfp4"] = ["--dtype", "bfloat16", "--expert-dtype", "mxfp4"]
CASES += [
    pytest.param(("qwen3_moe", name), id=f"qwen3_moe-{name}", marks=pytest.mark.slow)
    for name in ("bf12", "mxfp4")
]


@pytest.fixture(scope="module", params=CASES)
def served(request, tmp_path_factory):
    (family, precision), folder = request.param, tmp_path_factory.mktemp("watchdog")
    model = save_tiny(folder, family)
    with (
        serve(folder, "--kv-tokens", 4096, *FLAGS[precision]) as server,
        SamplerClient(server.address) as client,
    ):
        yield model, client


def sample(client, **options):
    groups = client.generate([[5, 6, 7], [9]], n=4, max_new_tokens=12, seed=0, **options)
    return [rollout for group in groups for rollout in group]


@torch.no_grad()
def check(watchdog, model, rollouts, version=0):
    batch = collate(rollouts)
    watchdog.check(token_logprobs(model(**batch.model_inputs()).logits, batch), batch, version)


def test_rounding_raises_no_alarm_even_without_replay(served):
    model, client = served
    for options in SAMPLING:
        rollouts = sample(client, **options)
        for trainer in model, copy.deepcopy(model).bfloat16():
            for part in rollouts, rollouts[:1]:
                check(MismatchWatchdog(trainer, client.status()), trainer, part)


def test_other_weights_are_warned_of_once_and_only_for_fresh_rollouts(served):
    model, client = served
    other, rollouts = copy.deepcopy(model), sample(client)
    other.model.norm.weight.data *= -4
    watchdog = MismatchWatchdog(other, client.status())
    check(watchdog, other, rollouts, version=1)
    straddling = [replace(r, versions=np.arange(len(r.token_ids)).clip(max=1)) for r in rollouts]
    check(watchdog, other, straddling, version=1)
    with pytest.warns(UserWarning, match="Likely causes"):
        check(watchdog, other, rollouts)
    check(watchdog, other, rollouts)


@pytest.mark.parametrize("layout", ["right", "left", "packed"])
def test_an_outlier_that_rollouts_share_counts_once(served, layout):
    model, client = served
    first = sample(client, temperature=0, ignore_eos=True)[0]

    def check_outlier(rollouts, position):
        """Each rollout has one gap, just within what a lone rollout of 12 tokens is allowed."""
        watchdog, batch = MismatchWatchdog(model, client.status()), collate(rollouts, layout=layout)
        outliers = batch.position_ids == position
        watchdog.check(batch.logprobs - 31 * watchdog._limit * outliers, batch, 0)

    def differing_at(index):
        head, tail = first.token_ids[:index], first.token_ids[index + 1 :]
        return [replace(first, token_ids=[*head, token, *tail]) for token in range(8)]

    check_outlier([first] * 8, position=8)
    check_outlier(differing_at(11), position=8)
    with pytest.warns(UserWarning, match="Likely causes"):  # The same token after other tokens.
        check_outlier(differing_at(0), position=8)
