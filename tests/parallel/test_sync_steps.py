"""A gRPC sync into ranks moves many chunks between two steps."""

import re

import pytest

from sampler.weight_sync.backlog import Backlog
from tests.checks import assert_all_follow
from tests.parallel.cases import generate, generating
from tests.servers import patched, serve
from tests.tiny import save_tiny, tiny_model
from trainer_bridge import SamplerClient

# From an update's first chunk on, a step lasts until 20 more have come or the update is verified,
# so the count does not depend on the host's speed. The log shows the order of steps and chunks.
LONG_STEPS = """
import os, threading
from sampler.executor.executor import Executor
from sampler.weight_sync.engine import EngineWeights
from sampler.weight_sync.rank import RankWeights
received, receiving = threading.Semaphore(0), threading.Event()

def before(cls, name, action):
    method = getattr(cls, name)
    def both(*args, **options):
        action()
        return method(*args, **options)
    both.__qualname__ = method.__qualname__
    setattr(cls, name, both)

def step():
    all(receiving.is_set() and received.acquire(timeout=30) for _ in range(20))
    os.write(1, b"<step>")

before(Executor, "launch", step)
before(EngineWeights, "begin", lambda: list(iter(lambda: received.acquire(False), False)))
before(EngineWeights, "write", lambda: (receiving.set(), received.release()))
before(EngineWeights, "verify", lambda: (receiving.clear(), received.release()))
before(RankWeights, "write", lambda: os.write(1, b"<chunk>"))
"""


@pytest.mark.slow
def test_all_chunks_that_come_during_a_step_are_stored_before_the_next(tmp_path):
    save_tiny(tmp_path, "qwen3_moe")
    flags, model = ("--expert-parallel", 2, "--kv-tokens", 16384), tiny_model("qwen3_moe", 1)
    options = {"delta": True, "bucket_bytes": 8192, "mode": "in_flight", "timeout": 25}
    with (
        serve(tmp_path, *flags, command=patched(LONG_STEPS)) as server,
        SamplerClient(server.address) as client,
    ):
        with generating(client) as rollouts:
            for is_delta in False, True:
                start = len(server.log)
                # An iterator's tensors are declared on the way, and that must take no step either.
                client.sync_weights(iter(model.state_dict().items()), **options)
                assert client.last_sync.delta == is_delta
                events = re.search("(?s)<chunk>.*<chunk>", server.log[start:])[0]
                steps, chunks = events.count("<step>"), events.count("<chunk>")
                assert chunks > 80 and steps <= chunks / 20 + 1
            assert not rollouts.done()
        assert_all_follow(generate(client), model)


def test_at_most_128_mib_wait_for_the_step_loop():
    stored = []
    backlog = Backlog(lambda action: action)  # A step loop that runs only what is waited for.
    for index in range(40):
        backlog.add(lambda index=index: stored.append(index), 4 * 2**20)
    assert stored == list(range(8))
    backlog.finish()
    assert stored == list(range(40))
