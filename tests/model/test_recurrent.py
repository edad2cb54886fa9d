"""A model with recurrent layers, with the other features, against transformers."""

import pytest

from tests.fleet.cases import assert_versions_hold, flat, prompts
from tests.servers import serve, wait_until
from tests.tiny import reference, save_tiny, tiny_model, with_rounded_experts
from trainer_bridge import SamplerClient

pytestmark = pytest.mark.slow

FAMILY = "qwen3_5_moe_text"
FLAGS = {
    "ranks": ("--expert-parallel", 2, "--draft-tokens", 3),
    "fleet": ("--replicas", 2, "--draft-tokens", 0),
}


@pytest.fixture(scope="module", params=FLAGS)
def client(request, tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("recurrent"), FAMILY)
    flags = "--kv-tokens", 1024, "--expert-dtype", "bf12", *FLAGS[request.param]
    with serve(folder, *flags) as server, SamplerClient(server.address) as client:
        yield client


def sync(client, seed, **options):
    model = tiny_model(FAMILY, seed)
    return {client.sync_weights(model, **options): with_rounded_experts(model, "bf12")}


def test_groups_outgrow_the_pool_and_go_on_through_a_sync_in_flight(client):
    models, before = sync(client, 1), client.status()
    settings = {"n": 4, "max_new_tokens": [20, 250, 250], "ignore_eos": True, "routes": True}
    stream = client.stream(prompts(3, 70), seed=0, **settings)
    rollouts = [next(stream)]
    wait_until(lambda: client.status().preemptions > before.preemptions)
    models |= sync(client, 2, mode="in_flight")
    rollouts += stream
    assert any(len(set(rollout.versions)) == 2 for rollout in rollouts)
    assert_versions_hold(rollouts, models)


def test_an_episode_goes_on_from_its_state_and_after_sleep_from_its_tokens(client):
    [model] = sync(client, 3).values()
    short = {"max_new_tokens": 21, "ignore_eos": True}
    turns = flat(client.generate(prompts(1, 70), n=2, routes=True, **short))
    turns = client.extend(turns, [[9] * 5] * 2, **short)
    assert [turn.cached_tokens for turn in turns] == [70 + 21 - 1] * 2
    client.sleep()
    client.wake()
    turns = client.extend(turns, [[8]] * 2, **short)
    for turn in turns:
        expected = reference(model, turn.prompt_ids + turn.token_ids).logprobs[70 - 1 :]
        assert turn.logprobs[turn.generated] == pytest.approx(expected[turn.generated], abs=2e-4)
