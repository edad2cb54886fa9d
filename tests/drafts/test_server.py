"""The real drafter, through real servers. A tiny model that is greedy soon repeats itself."""

import pytest
import torch

from tests.engines import random_tokens
from tests.servers import serve, wait_until
from tests.serving.tokenizer import byte_level_tokenizer
from tests.tiny import save_tiny, tiny_model
from trainer_bridge import SamplerClient

PROMPTS = [random_tokens(9), random_tokens(70)]
OPTIONS = {"temperature": 0, "ignore_eos": True, "routes": True}
TOKENIZER = byte_level_tokenizer()


def assert_greedy(model, rollout, version=0):
    ids = torch.tensor(rollout.prompt_ids + rollout.token_ids)
    with torch.no_grad():
        logprobs = model(ids[None]).logits[0, len(rollout.prompt_ids) - 1 : -1].log_softmax(-1)
    own = torch.as_tensor(rollout.generated) & (torch.as_tensor(rollout.versions) == version)
    assert own.any() and torch.equal(logprobs.argmax(-1)[own], ids[-len(own) :][own])
    assert torch.allclose(logprobs.amax(-1)[own], torch.as_tensor(rollout.logprobs)[own], atol=1e-4)


def wait_for_tokens(client):
    enough = client.status().generated_tokens + 30
    wait_until(lambda: client.status().generated_tokens > enough)


@pytest.mark.parametrize(
    "flags",
    [
        (),
        pytest.param(("--expert-parallel", 2), marks=pytest.mark.slow),
        pytest.param(("--expert-parallel", 2, "--attention-parallel=data"), marks=pytest.mark.slow),
        pytest.param(("--replicas", 2), marks=pytest.mark.slow),
    ],
    ids=["one", "ranks", "data-parallel", "fleet"],
)
def test_episodes_stop_strings_and_syncs_give_what_transformers_does(tmp_path, flags):
    model = save_tiny(tmp_path, "qwen3_moe", vocab_size=len(TOKENIZER))
    TOKENIZER.save_pretrained(tmp_path)
    flags = "--draft-tokens", 3, "--metrics-port", 0, "--log-interval", 0.3, *flags
    with serve(tmp_path, *flags) as server, SamplerClient(server.address) as client:
        first = [group[0] for group in client.generate(PROMPTS, max_new_tokens=60, **OPTIONS)]
        for episode in client.extend(first, [[5, 6], [7]], max_new_tokens=9, ignore_eos=True):
            assert_greedy(model, episode)

        before = client.status()
        [[again], _] = client.generate(PROMPTS, max_new_tokens=60, **OPTIONS)
        assert again.token_ids == first[0].token_ids and (again.routes == first[0].routes).all()
        status = client.status()
        assert status.drafted_tokens >= status.accepted_tokens > before.accepted_tokens
        assert server.metrics()["accepted_tokens_total",] == status.accepted_tokens
        server.wait_for_log(r"; (?!1\.00)\d\.\d\d tokens a step for each")

        for end in range(5, 40):
            if (stop := TOKENIZER.decode(again.token_ids[end])).isalpha():
                break
        [[stopped]] = client.generate(PROMPTS[:1], max_new_tokens=60, stop=[stop], **OPTIONS)
        assert stopped.finish_reason == "stop" and len(stopped.token_ids) <= end + 1
        assert stopped.token_ids == again.token_ids[: len(stopped.token_ids)]
        assert stop not in TOKENIZER.decode(stopped.token_ids[:-1])

        newer = tiny_model("qwen3_moe", seed=1, vocab_size=len(TOKENIZER))
        stream = client.stream(PROMPTS[:1], max_new_tokens=2000, **OPTIONS)
        wait_for_tokens(client)
        client.sync_weights(newer, mode="in_flight")
        wait_for_tokens(client)
        stream.abort()
        [spanning] = stream
        assert_greedy(model, spanning, version=0)
        assert_greedy(newer, spanning, version=1)
