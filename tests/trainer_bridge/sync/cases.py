"""A and B are two sets of weights for one tiny MoE. "Fresh B" is a new server started on B."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from subprocess import PIPE

import numpy as np

from tests.processes import start_python
from tests.servers import wait_until
from trainer_bridge.sync import sender

FAMILY = "qwen3_moe"
PROMPT = [(7 * position + 3) % 200 for position in range(150)]  # Several KV pages.
WEIGHT = "model.layers.1.self_attn.q_proj.weight"
ROUTER = "model.layers.0.mlp.gate.weight"


def nccl_host(name):
    """Two NCCL ranks can share a card if they take themselves for two hosts."""
    return {"NCCL_HOSTID": name, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def probe(client, **options):
    options = {"max_new_tokens": 4, "seed": 5, "routes": True, "ignore_eos": True, **options}
    return client.generate([PROMPT], timeout=120, **options)[0][0]


def assert_identical(rollout, expected, batched=False):
    assert rollout.token_ids == expected.token_ids
    assert np.array_equal(rollout.routes, expected.routes)
    # On a CPU, neighbours and cache hits change the products' shapes, and so their last bits.
    tolerance = 1e-4 if batched or rollout.cached_tokens != expected.cached_tokens else 0
    np.testing.assert_allclose(rollout.logprobs, expected.logprobs, rtol=0, atol=tolerance)


def failing_halfway(model):
    pairs = list(model.state_dict().items())
    yield from pairs[: len(pairs) // 2]
    raise OSError("the source broke")


def at_third_chunk(monkeypatch, action):
    """`action` runs once the third chunk is packed, just before it is announced and broadcast."""
    checksum, count = sender.checksum, itertools.count(1)

    def both(data):
        if next(count) == 3:
            action()
        return checksum(data)

    monkeypatch.setattr(sender, "checksum", both)


@contextmanager
def running_rollout(client, tokens=1500, **options):
    """The future of a rollout that has drawn its first tokens."""
    before = client.status().generated_tokens
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(probe, client, max_new_tokens=tokens, **options)
        wait_until(lambda: client.status().generated_tokens >= before + 3)
        try:
            yield future
        finally:
            if not future.done():
                client.abort()


@contextmanager
def stalled_sync(client, model, **options):
    """The future of a sync that stops half way until the block ends."""
    halfway, proceed = threading.Event(), threading.Event()

    def source():
        for index, pair in enumerate(model.state_dict().items()):
            if index == 12:
                halfway.set()
                proceed.wait()
            yield pair

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(client.sync_weights, source(), **{"bucket_bytes": 4096, **options})
        try:
            wait_until(lambda: halfway.is_set() or future.done())
            yield future
        finally:
            proceed.set()


@contextmanager
def stalled_trainer(address, folder, device="cpu", env=None, **options):
    """A process that has sent half of the checkpoint, and sends the rest on a line of input."""
    command = "tests.trainer_bridge.sync.stalling_trainer", address, folder, device
    settings = repr({"bucket_bytes": 4096, **options})
    with start_python("-m", *command, settings, env=env, stdin=PIPE, stdout=PIPE) as process:
        try:
            assert "halfway\n" in iter(process.stdout.readline, "")
            yield process
        finally:
            process.kill()


def finish(trainer):
    """Lets a stalled trainer go on, and returns what it prints."""
    print(file=trainer.stdin, flush=True)
    trainer.wait(60)
    return trainer.stdout.read()


@dataclass
class Weights:
    model: object
    folder: object
    fresh: object = None
    """What `probe` gave on a server that had just loaded these weights from disk."""
