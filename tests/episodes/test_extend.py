"""`extend` adds turns to a rollout, and changes nothing that the rollout had."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from sampler_protos import codec
from tests.checks import refused
from tests.episodes.cases import (
    MAX_MODEL_LEN,
    PROMPT,
    all_ids,
    assert_begins_with,
    assert_follows,
    cut,
)
from tests.tiny import reference
from trainer_bridge import (
    AsyncSamplerClient,
    MismatchWatchdog,
    collate,
    load_rollouts,
    measure_mismatch,
    replay_routes,
    save_rollouts,
    token_logprobs,
)

FIRST_TURN = {"max_new_tokens": 6, "seed": 1, "ignore_eos": True, "routes": True}
REPLY = [{"role": "tool", "name": "add", "content": "12"}]


def first_turns(client, n, **settings):
    return client.generate([PROMPT], n=n, **FIRST_TURN | settings)[0]


def test_ids_text_messages_and_nothing_can_be_given(agent, client):
    first = first_turns(client, 5, temperature=0.7)
    given = [torch.tensor([7, 8, 9]), " the barn", REPLY, [], ""]
    texts = [None, " the barn", "<end>\n<s>user: [12]<end>\n<s>assistant:", "", ""]
    second = client.extend(first, given, max_new_tokens=4, ignore_eos=True)
    for before, episode, text in zip(first, second, texts, strict=True):
        ids = [7, 8, 9] if text is None else agent.tokenizer.encode(text, add_special_tokens=False)
        assert episode.token_ids[6:-4] == ids
        assert episode.generated.tolist() == [True] * 6 + [False] * len(ids) + [True] * 4
        assert (episode.turn_start, episode.requested_tokens) == (6 + len(ids), 4)
        assert episode.text == agent.tokenizer.decode(
            episode.token_ids[-4:], skip_special_tokens=True
        )
        assert (episode.sample_index, episode.seed) == (before.sample_index, before.seed)
        assert_begins_with(episode, before)
        assert_follows(episode, agent.models[0])

    unbroken = first_turns(client, 5, temperature=0.7, max_new_tokens=10)
    assert [r.token_ids for r in second[3:]] == [r.token_ids for r in unbroken[3:]]


def test_drawn_tokens_are_never_tokenized_again(agent, client):
    letters = [agent.tokenizer.encode(letter, add_special_tokens=False)[0] for letter in " the)"]
    [rollout] = first_turns(client, 1)
    rollout = replace(rollout, token_ids=[*letters, agent.tokenizer.eos_token_id])
    question = [{"role": "user", "content": "why?"}]
    options = {"enable_thinking": False}
    [episode] = client.extend([rollout], [question], chat_options=options)
    assert episode.token_ids[:6] == rollout.token_ids
    given = agent.tokenizer.decode(episode.token_ids[6 : episode.turn_start])
    assert given == "\n<s>user: why?<end>\n<s>assistant:()"


def test_finished_and_failed_episodes_come_back_as_they_are(client):
    done, going, other = first_turns(client, 3)
    failed = replace(other, finish_reason="error", error="NaN")
    same, longer, still_failed = client.extend(
        [done, going, failed], [None, [4], [4]], ignore_eos=True
    )
    assert same is done and still_failed is failed
    assert len(longer.token_ids) == 6 + 1 + 6
    assert client.extend([], []) == []


def test_earlier_turns_keep_their_records_across_a_sync(agent, client):
    old, new = agent.models
    before = client.extend(first_turns(client, 2), [[7] * 70, REPLY], ignore_eos=True)
    version = client.sync_weights(new)
    after = client.extend(before, [REPLY, [9, 9]], ignore_eos=True)
    for earlier, episode in zip(before, after, strict=True):
        assert_follows(earlier, old)
        assert_begins_with(episode, earlier)
        assert episode.versions[episode.generated].tolist() == [0] * 12 + [version] * 6
        expected, kept = reference(new, all_ids(episode)), len(earlier.routes)
        np.testing.assert_allclose(episode.logprobs[-6:], expected.logprobs[-6:], atol=2e-4)
        same = (np.sort(episode.routes) == np.sort(expected.routes)).all(-1)
        assert not same[:kept].all() and (same | (expected.margins < 1e-3))[kept:].all()


def test_an_episode_without_room_ends_and_spares_the_others(agent, client):
    first = first_turns(client, 6)
    room = MAX_MODEL_LEN - len(PROMPT) - 6
    huge = [{"role": "tool", "content": "x" * 40 * MAX_MODEL_LEN}]
    given = [[4] * room, "x" * room, huge, [4] * 10**5, [4] * (room - 2), [4]]
    *full, last_gasp, roomy = client.extend(first, given, ignore_eos=True)
    for before, episode in zip(first, full, strict=False):
        assert (episode.finish_reason, episode.text) == ("length", "")
        assert episode.token_ids == before.token_ids and episode.turn_start == 6
        assert np.array_equal(episode.routes, before.routes)
    assert (len(all_ids(last_gasp)), last_gasp.finish_reason) == (MAX_MODEL_LEN, "length")
    assert len(roomy.token_ids) == 13
    [again] = client.extend([last_gasp], [""])
    assert (again.token_ids, again.finish_reason) == (last_gasp.token_ids, "length")
    for episode in (again, roomy):
        assert_follows(episode, agent.models[0])


def test_stop_strings_count_only_in_the_new_turn(agent, client):
    first = first_turns(client, 1)
    [whole] = client.extend(first, ["goats"], max_new_tokens=30, ignore_eos=True)
    pieces = [agent.tokenizer.decode([token]) for token in whole.token_ids[whole.turn_start :]]
    end = next(
        i for i in range(2, 30) if pieces[i].isascii() and pieces[i] not in "".join(pieces[:i])
    )
    stops = ["goats", pieces[end]]
    [episode] = client.extend(first, ["goats"], max_new_tokens=30, ignore_eos=True, stop=stops)
    assert episode.token_ids == whole.token_ids[: whole.turn_start + end + 1]
    assert episode.finish_reason == "stop"
    assert_follows(episode, agent.models[0])


def test_an_aborted_turn_resumes_within_its_own_limit(agent, client):
    [first] = first_turns(client, 1)
    [whole] = client.extend([first], [REPLY], max_new_tokens=9, ignore_eos=True)

    async def aborted_before_it_starts():
        async with AsyncSamplerClient(agent.server.address) as other:
            stream = other.stream([(first, REPLY)], max_new_tokens=9, ignore_eos=True)
            await stream.abort()
            return [rollout async for rollout in stream]

    [unstarted] = asyncio.run(aborted_before_it_starts())
    assert unstarted.token_ids == whole.token_ids[:-9] and (unstarted.routes[10:] == -1).all()
    for episode in client.resume([unstarted, cut(whole, 4)], ignore_eos=True):
        for name in ("token_ids", "text", "turn_start", "requested_tokens", "finish_reason"):
            assert getattr(episode, name) == getattr(whole, name)
        assert_follows(episode, agent.models[0])
    assert_follows(*client.extend([unstarted], ["more"]), agent.models[0])


def test_thirty_turns_move_each_row_of_routes_once(agent, client, monkeypatch):
    sizes, read = [], codec.RolloutReader.read

    def counting(self, response):
        sizes.append((sum(len(part.routes) for part in response.parts), response.ByteSize()))
        return read(self, response)

    monkeypatch.setattr(codec.RolloutReader, "read", counting)
    group = first_turns(client, 1, max_new_tokens=3)
    for turn in range(29):
        group = client.extend(group, [[10 + turn] * 20], ignore_eos=True)
    [episode] = group
    route_bytes, all_bytes = np.array(sizes).T
    assert len(sizes) == 30 and route_bytes.sum() == episode.routes.size
    assert all_bytes[1:].max() < all_bytes[1] + 40  # Only the text's length varies.
    assert episode.cached_tokens > len(all_ids(episode)) - 100
    assert_follows(episode, agent.models[0])


def test_an_episode_can_branch_and_its_routes_are_not_copied_each_turn(agent, client):
    [trunk] = client.extend(first_turns(client, 1), [[4] * 9], ignore_eos=True)
    branches = client.extend([trunk] * 3, [[7], [8], [9]], ignore_eos=True)
    branches += client.resume([cut(trunk, 2)], max_new_tokens=3, ignore_eos=True)
    assert sum(np.shares_memory(branch.routes, trunk.routes) for branch in branches) == 1
    for episode in [trunk, *branches, *client.extend(branches, [[5]] * 4, ignore_eos=True)]:
        assert_follows(episode, agent.models[0])


def test_a_saved_episode_goes_on_as_the_original(client, tmp_path):
    episodes = client.extend(first_turns(client, 2), [REPLY, "sheep"], ignore_eos=True)
    save_rollouts(tmp_path / "a.parquet", [cut(episode, 2) for episode in episodes])
    resumed = client.resume(load_rollouts(tmp_path), ignore_eos=True)
    for episode, original in zip(resumed, episodes, strict=True):
        assert episode.token_ids == original.token_ids
        assert episode.generated.tolist() == original.generated.tolist()


def test_routes_can_start_at_a_later_row(client):
    settings = {**FIRST_TURN, "n": 2, "seed": [1, 1]}
    whole, late = client.generate([PROMPT] * 2, routes_from=[0, 3], **settings)
    longer = client.extend(whole + late, [[4]] * 4)
    for a, b in zip(whole + longer[:2], late + longer[2:], strict=True):
        assert np.array_equal(a.routes[3:], b.routes)
    with refused("INVALID_ARGUMENT", "prompt 0: routes_from 5"):
        client.generate([PROMPT], routes_from=5)


@pytest.mark.parametrize("layout", ["right", "left", "packed"])
def test_a_batch_trains_on_every_turn_and_on_nothing_given(agent, client, layout):
    model, group = agent.models[0], first_turns(client, 3, top_k=20, temperature=0.8)
    for given in [REPLY, "sheep", None], [[4, 4], [], None]:
        group = client.extend(group, given, ignore_eos=True)
    batch = collate(group, layout=layout)
    drawn = [token for r in group for token in np.array(r.token_ids)[r.generated]]
    assert batch.input_ids[batch.completion_mask].tolist() == drawn and len(drawn) == 18 + 18 + 6
    assert batch.support_sizes.tolist() == (batch.completion_mask * 20).tolist()
    assert (batch.temperatures[~batch.completion_mask] == 1).all()
    with torch.no_grad(), replay_routes(model, batch.routes) as choices:
        logprobs = token_logprobs(model(**batch.model_inputs()).logits, batch)
    report = measure_mismatch(logprobs, batch, router_choices=choices)
    assert report.tokens == len(drawn) and report.max_gap < 1e-3
    assert report.routes == 2 * sum(len(all_ids(r)) - 1 for r in group)
    assert not logprobs[~batch.completion_mask].any()
    with pytest.warns(UserWarning, match="mismatch"):  # Given tokens make no episode stale.
        MismatchWatchdog(model, client.status()).check(
            logprobs + (batch.rollout_index < 2), batch, 0
        )


def test_the_async_client_extends_alike(agent, client):
    first = first_turns(client, 2)

    async def extend():
        async with AsyncSamplerClient(agent.server.address) as other:
            return await other.extend(first, [REPLY, None])

    for a, b in zip(asyncio.run(extend()), client.extend(first, [REPLY, None]), strict=True):
        assert (a.token_ids, a.turn_start) == (b.token_ids, b.turn_start)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("text", "given must be a list"),
        ([[4]], "given has 1 entries for 2 rollouts"),
        ([None, REPLY[0]], "what rollout 1 is given .* a list of its own"),
        ([None, [999]], "rollout 1: token id 999"),
        ([None, [{"role": "narrator", "content": "x"}]], "rollout 1: .* leaves out .*'narrator'"),
    ],
)
def test_what_cannot_be_given_is_named(client, given, cause):
    with refused("INVALID_ARGUMENT", cause):
        client.extend(first_turns(client, 2), given)
