"""The frameworks' own clients against a server, with gRPC as the reference."""

import json
import os
import random
import subprocess

import numpy as np
import pytest
import torch

from tests.gateway.cases import (
    CHAT,
    LOOPBACK,
    PROMPT,
    assert_close,
    assert_routes,
    chat_model,
)
from tests.lora import adapted
from tests.processes import ROOT, run_python
from tests.tiny import reference

pytestmark = pytest.mark.slow

VERIFIERS_PYTHON = ROOT / "build" / "verifiers" / "bin" / "python"
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def printed(run):
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout.splitlines()[-1])


@pytest.mark.skipif(not VERIFIERS_PYTHON.exists(), reason="`make test-slow` installs verifiers")
def test_verifiers_joins_two_turns_into_the_episode_of_grpc(served):
    script = ROOT / "tests" / "gateway" / "clients" / "verifiers_episode.py"
    command, env = (
        [VERIFIERS_PYTHON, "-I", script, served.http.url, served.name],
        os.environ | OFFLINE,
    )
    result = printed(subprocess.run(command, capture_output=True, text=True, env=env))
    for turn in result["turns"]:
        [expected] = served.expected(turn["prompt_ids"], max_new_tokens=10, temperature=0.9)
        assert turn["token_ids"] == expected.token_ids
        assert_close(turn["logprobs"], expected.logprobs)
    assert result["turns"][1]["routes_from"] > len(result["turns"][0]["prompt_ids"])
    assert_routes(np.array(result["routes"])[:-1], expected.routes)  # It pads the last token's.


def test_trls_loop_gives_its_trainer_the_rollouts_of_grpc(served):
    command = "-m", "tests.gateway.clients.trl_loop", served.http.url, served.name
    result, seeds = printed(run_python(*command, env=OFFLINE, plain=True)), random.Random(0)
    assert result["kv_cap"] == 2  # 16,384 tokens of KV cache, over --max-model-len.
    options = {"max_new_tokens": 10, "temperature": 0.8, "top_logprobs": 8}
    rollouts = [served.expected(CHAT, seeds.getrandbits(63), **options)[0] for _ in range(4)]
    expected = {(*each.prompt_ids, *each.token_ids): each for each in rollouts}
    for sample in result["group"]:
        rollout, drawn = (
            expected.pop(tuple(sample["input_ids"])),
            np.bool_(sample["completion_mask"]),
        )
        assert_close(np.array(sample["old_log_probs"])[drawn], rollout.logprobs)
        assert np.array_equal(np.array(sample["sampler_ids"])[drawn, :8], rollout.top_token_ids)
        assert_close(np.array(sample["sampler_log_probs"])[drawn, :8], rollout.top_logprobs)
    assert not expected


def test_trl_publishes_adapters_and_its_loop_samples_from_the_latest(served, folder, model):
    (policy := adapted(model)).save_pretrained(saved := folder.parent / "trl")
    command = "-m", "tests.gateway.clients.trl_loop", served.http.url, served.name, saved
    result = printed(run_python(*command, env=OFFLINE, plain=True))
    assert served.client.status().adapters == {"policy-v2": 1, "policy-v3": 1}
    for name in "policy-v2", "policy-v3":
        served.client.drop_adapter(name, mode="abort")
    assert len(result["group"]) == 4
    for sample in result["group"]:
        ids, drawn = torch.tensor(sample["input_ids"]), np.bool_(sample["completion_mask"])
        logits = reference(policy, ids.tolist()).logits[:-1]
        expected = (torch.as_tensor(logits) / 0.8).log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        assert_close(np.array(sample["old_log_probs"])[drawn], expected[drawn[1:]])


def assert_is_sample(sample, rollout):
    assert sample["token_ids"] == rollout.token_ids
    assert_close(sample["logprobs"], rollout.logprobs)
    assert_routes(np.array(sample["routes"]), rollout.routes)


def test_slime_discovers_generates_aborts_and_updates(served, folder, model):
    """Needs a checkout of THUDM/slime on PYTHONPATH, with httpx, pybase64 and pylatexenc."""
    pytest.importorskip("slime")
    (new_model := chat_model(seed=1)).save_pretrained(new := folder.parent / "slime")
    command = "-m", "tests.gateway.clients.slime_steps", served.http.url, served.name, new
    result = printed(run_python(*command, env=OFFLINE | LOOPBACK, plain=True))

    [expected] = served.expected(max_new_tokens=12, temperature=0.9)
    for name in "plain", "streamed", "from_disk":
        assert_is_sample(result[name], expected)
    [score] = served.client.score([PROMPT + expected.token_ids], temperature=0.9)
    assert_close(result["teacher"][1:], score.logprobs)
    for name, status in ("aborted", "ABORTED"), ("resumed", "TRUNCATED"):
        options = {"max_new_tokens": len(result[name]["token_ids"]), "ignore_eos": True}
        assert_is_sample(result[name], *served.expected(temperature=0.9, **options))
        assert result[name]["status"] == status

    assert result["broadcast"]["versions"] + result["from_disk"]["versions"] == ["1", "2"]
    served.client.sync_weights(new_model)
    [updated] = served.expected(max_new_tokens=12, temperature=0.9)
    served.client.sync_weights(model)
    assert_is_sample(result["broadcast"], updated)
