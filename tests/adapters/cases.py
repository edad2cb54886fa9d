"""One base, and adapters for it. A "policy" is the PEFT model that a rollout must follow."""

from contextlib import contextmanager
from types import SimpleNamespace

from tests.checks import assert_drawn_by, assert_follows
from tests.engines import random_tokens
from tests.lora import adapted
from tests.servers import serve
from tests.tiny import save_tiny
from trainer_bridge import Rollout, SamplerClient

PROMPT = random_tokens(150)  # Two full pages.
SHORT = {"max_new_tokens": 5, "seed": 3, "ignore_eos": True, "routes": True}
ENDLESS = SHORT | {"max_new_tokens": 30_000}
OTHER_BASE = r"base is not the sampler's: model\.layers\.0\..* differs"
ROOM = "--max-adapters", 3, "--max-adapter-rank", 8, "--adapter-experts", "--kv-tokens", 32768


@contextmanager
def serve_base(folder, *flags, family="qwen3_moe"):
    base = save_tiny(folder, family, max_position_embeddings=32768)
    first, second = adapted(base, 1), adapted(base, 2, experts=True, r=8, use_rslora=True)
    later = adapted(base, 3, r=2)
    with serve(folder, *ROOM, *flags) as server, SamplerClient(server.address) as client:
        yield SimpleNamespace(**locals())


def sync_both(setup):
    """Leaves version 1 of the adapters "first" and "second", and no other."""
    client = setup.client
    for name in client.status().adapters:
        client.drop_adapter(name, mode="abort")
    assert client.sync_adapter("first", setup.first) == 1
    assert client.sync_adapter("second", setup.second) == 1


def assert_each_follows(client, policies, n=2):
    """In one batch, on one prompt. `policies` go by the adapter's name."""
    groups = client.generate([PROMPT] * len(policies), n=n, adapter=list(policies), **SHORT)
    for group, (name, policy) in zip(groups, policies.items(), strict=True):
        for rollout in group:
            assert (rollout.adapter, len(rollout.token_ids)) == (name, 5)
            assert_follows(rollout, policy)
    return groups


def assert_versions_follow(rollout, policies):
    """`policies` go by version, and each drew some of the tokens."""
    assert set(rollout.versions[rollout.generated]) == policies.keys()
    for version, policy in policies.items():
        assert_drawn_by(rollout, policy, rollout.versions == version)


class Running:
    """One call with an endless rollout for each adapter. All have drawn their first tokens."""

    def __init__(self, client, *adapters):
        prompts = [PROMPT] * len(adapters)
        self.stream = client.stream_tokens(prompts, adapter=adapters, **ENDLESS)
        self.ended, self._adapters = {}, adapters
        self.advance()

    def advance(self, tokens=3):
        """Until each of the unfinished rollouts has sent so many more tokens."""
        left = {name: tokens for name in self._adapters if name not in self.ended}
        while any(count > 0 and name not in self.ended for name, count in left.items()):
            event = self._next()
            left[self._adapters[event.prompt_index]] -= len(event.token_ids)

    def wait_for(self, adapter):
        while adapter not in self.ended:
            self._next()
        return self.ended[adapter]

    def abort(self):
        self.stream.abort()
        return [self.wait_for(name) for name in self._adapters]

    def _next(self):
        if isinstance(event := next(self.stream), Rollout):
            self.ended[event.adapter] = event
        return event


def generate_for_a_while(client, adapter):
    """Whatever ran beside this call has been prefilled, and has drawn tokens."""
    client.generate([PROMPT] * 4, adapter=adapter, **SHORT | {"max_new_tokens": 12})
