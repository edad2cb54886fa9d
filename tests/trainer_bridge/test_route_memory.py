import threading
import time

import numpy as np
import pytest

from sampler_protos import codec
from sampler_protos.v1 import sampler_pb2 as pb
from trainer_bridge import calls, route_memory
from trainer_bridge.route_memory import RouteMemory


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(route_memory, "_BLOCK_IDS", 1000)
    monkeypatch.setattr(route_memory, "_BLOCKS_AHEAD", 3)


def receive(reader, sent):
    def record(index, routes):
        shape, data = codec.pack_routes(routes)
        scalars = {"sample_index": index, "finish_reason": pb.FINISH_REASON_STOP}
        return scalars | {"route_shape": shape}, {"prompt_ids": bytes(4), "routes": data}

    responses = codec.responses(pb.GenerateResponse, map(record, range(len(sent)), sent))
    return [rollout.routes for response in responses for rollout in reader.read(response)]


def request(n):
    return calls.generation([[7] * 100], n=n, routes=True).request


def helpers():
    return [thread for thread in threading.enumerate() if thread.name == "route-memory"]


def test_routes_of_any_size_keep_their_values_whatever_memory_was_ready():
    memory, random, kept = RouteMemory(), np.random.default_rng(0), []
    for layers in 3, 3, 5, 1:  # The server behind an address can change.
        rows = 0, 100, 60, 400, 1, 166, 167, 100, 100, 100, 100, 100
        sent = [random.integers(0, 300, (count, layers, 2), np.int16) for count in rows]
        with memory.reader(request(len(sent))) as reader:
            time.sleep(0.02)
            kept += zip(sent, receive(reader, sent), strict=True)

    for sent, received in kept:
        assert received.dtype == np.int16 and received.flags.writeable
        assert np.array_equal(received, sent)


def test_a_huge_call_holds_a_bounded_reserve_and_leaves_no_thread(monkeypatch):
    memory = RouteMemory()
    with memory.reader(request(1)) as reader:
        receive(reader, [np.zeros((100, 3, 2), np.int16)])

    made, empty = [], np.empty
    monkeypatch.setattr(np, "empty", lambda size, dtype: made.append(size) or empty(size, dtype))
    with memory.reader(request(2**31)):
        helper = helpers()[-1]
        helper.join(0.3)

    helper.join(10)
    assert not helper.is_alive()
    assert 0 < sum(made) <= 3000
