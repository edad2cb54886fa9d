"""The snippets of the pages on episodes and partial rollouts do what the pages say."""

from functools import partialmethod
from itertools import product

from tests.episodes.cases import PROMPT, assert_follows
from tests.episodes.test_chat import QUESTION, add
from tests.snippets import run_snippets
from trainer_bridge import AsyncSamplerClient, SamplerClient


def test_the_page_on_episodes(agent, client, monkeypatch):
    # A random model would take long to end a turn by itself.
    for kind, name in product(
        (SamplerClient, AsyncSamplerClient), ("generate", "stream", "extend")
    ):
        method = partialmethod(getattr(kind, name), stop_token_ids=range(0, 320, 3))
        monkeypatch.setattr(kind, name, method)
    names = run_snippets(
        "episodes.md",
        client=client,
        address=agent.server.address,
        chat=QUESTION,
        tools=[add],
        run_tool=lambda text: "12",
    )
    assert names["batch"].completion_mask.sum() == sum(r.generated.sum() for r in names["group"])
    for episode in names["group"] + names["episodes"]:
        assert agent.tokenizer.decode(episode.token_ids).count("user: [12]") == 3
        assert_follows(episode, agent.models[0])


def test_the_page_on_partial_rollouts(agent, client, capsys, monkeypatch):
    steps = []

    def stream_groups(entries, **settings):
        """A batch's first prompt ends soon, and its second does not."""
        limits = {"max_new_tokens": [5] * (len(entries) - 1) + [900], "ignore_eos": True}
        return SamplerClient.stream_groups(client, entries, **settings | limits)

    monkeypatch.setattr(client, "stream_groups", stream_groups)
    names = run_snippets(
        "partial-rollouts.md",
        client=client,
        prompt_batches=[[PROMPT, "goats"]] * 2,
        groups_per_step=1,
        train=steps.append,
        model=agent.models[1],
    )
    assert [len(groups) for groups in steps] == [1, 1]
    assert [set(group[0].versions) for group in names["carried"]] in ([{0, 1}, {1}], [{1}, {0, 1}])
    assert [r.finish_reason in ("stop", "length") for r in names["whole"]] == [True] * 4
    assert " 0 0 [" in capsys.readouterr().out
