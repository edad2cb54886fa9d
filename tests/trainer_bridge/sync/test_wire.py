"""The Weights service as a client in another language sees it: weights.proto and nothing else."""

import io
import pickle
import random
import tracemalloc
import zlib

import grpc
import numpy as np
import pytest
import torch

from sampler_protos.errors import sampler_errors
from sampler_protos.transfer import chunks, framing
from sampler_protos.v1 import weights_pb2 as pb
from sampler_protos.v1.weights_pb2_grpc import WeightsStub
from tests.checks import refused
from tests.trainer_bridge.sync.cases import assert_identical, probe
from trainer_bridge import SamplerError


def documented_checksum(data):
    words = np.frombuffer(data, "<u8")
    lanes = np.zeros(min(len(words), 16372), "<u8")
    np.add.at(lanes, np.arange(len(words)) % 16372, words)
    return zlib.crc32(lanes.tobytes())


def chunk(data, **fields):
    header = {"size": len(data), "checksum": documented_checksum(data), **fields}
    return pb.UpdateRequest(data=data, chunk=pb.Chunk(**header))


def transaction(state, size=100_000, **begin):
    """Begin, the chunks, Verify, Commit."""
    tensors = [pb.TensorInfo(name=k, shape=v.shape, dtype="float32") for k, v in state.items()]
    stream = b"".join(v.numpy().tobytes() + bytes(-v.nbytes % 16) for v in state.values())
    return [
        pb.UpdateRequest(tensors=tensors, begin=pb.Begin(**begin)),
        *(chunk(stream[start : start + size]) for start in range(0, len(stream), size)),
        pb.UpdateRequest(verify=pb.Verify()),
        pb.UpdateRequest(commit=pb.Commit()),
    ]


@pytest.fixture
def update(server):
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        raw = channel.stream_stream("/moe_sampler.v1.Weights/Update")

        def update(requests):
            method = raw if bytes in map(type, requests) else WeightsStub(channel).Update
            if method is raw:
                requests = [r if type(r) is bytes else r.SerializeToString() for r in requests]
            with sampler_errors():
                return list(method(iter(requests), timeout=60))

        yield update


def test_a_plain_stub_can_sync_with_a_message_over_4_mib(client, update, b):
    ignored = {"model.rotary_emb.inv_freq": torch.ones(1_300_001)}
    requests = transaction({**ignored, **b.model.state_dict()}, size=2**23)
    assert requests[1].ByteSize() > 4 * 2**20
    responses = update(requests)
    assert len(responses) == len(requests)
    assert responses[-1].committed.version == client.status().weight_version
    assert_identical(probe(client), b.fresh)


def test_a_verified_update_changes_nothing_until_it_commits(client, update, a, b):
    with refused("INVALID_ARGUMENT", "ended without a commit"):
        update(transaction(b.model.state_dict())[:-1])
    assert_identical(probe(client), a.fresh)


def test_foreign_bytes_and_wrong_lengths_are_refused(client, update, a, b):
    begin, first, *rest = transaction(b.model.state_dict())
    for requests, cause in [
        ([pickle.dumps({"weights": [1, 2]})], "UpdateRequest|Begin"),
        ([random.Random(0).randbytes(500)], "UpdateRequest|Begin"),
        ([first], "must start with Begin"),
        ([begin, begin], "sent twice"),
        ([begin, pb.UpdateRequest()], "must be a Chunk"),
        ([begin, chunk(first.data, size=16)], "size is 16, but it has 100000 bytes"),
        ([begin, chunk(bytes(8))], "multiple of 16"),
        ([begin, first, *rest[:-2], chunk(bytes(16))], "have 0 left"),
        ([begin, first, *rest[-2:]], "only 100000 of"),
        ([begin, chunk(b"", size=16, sparse=True)], "needs a base"),
        (transaction(b.model.state_dict(), mode=9), "unknown rollout mode"),
        (transaction(b.model.state_dict(), staging=9), "unknown staging"),
        (transaction(b.model.state_dict(), ipc=pb.IpcBucket()), "needs a sampler on a GPU"),
    ]:
        with refused("INVALID_ARGUMENT", cause):
            update(requests)
    assert_identical(probe(client), a.fresh)


def test_bad_sparse_chunks_are_refused(client, update, a):
    state = a.model.state_dict()
    base_id = update(transaction(state))[-1].committed.weights_id
    begin, first, *_ = transaction(state, base_id=base_id)
    first.chunk.sparse = True
    for data, code, cause in [
        (bytes(7), "INVALID_ARGUMENT", "6 bytes per change"),
        (np.int32(50_000).tobytes() + bytes(2), "INVALID_ARGUMENT", "beyond its size"),
        (np.int32(-1).tobytes() + bytes(2), "INVALID_ARGUMENT", "beyond its size"),
        (np.int32(3).tobytes() + bytes(2), "DATA_LOSS", "checksum"),
    ]:
        first.data = data
        with refused(code, cause):
            update([begin, first])
    assert_identical(probe(client), a.fresh)


def damage(requests, rng):
    """Makes one change after which the transaction is wrong."""
    tensors, index = requests[0].tensors, rng.randrange(1, len(requests) - 2)
    tensor, victim = rng.choice(tensors), requests[index]
    data = bytearray(victim.data)
    match rng.randrange(12):
        case 0:
            tensor.name = tensor.name[: rng.randrange(len(tensor.name))]
        case 1:
            tensor.shape[rng.randrange(len(tensor.shape))] = rng.choice([0, 1, 7, 2**32, 2**64 - 1])
        case 2:
            tensor.shape.append(1)
        case 3:
            tensor.dtype = rng.choice(["", "bfloat16", "int32", "float64"])
        case 4:
            tensors.remove(tensor)
        case 5:
            tensors.append(tensor)
        case 6:
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
            victim.data = bytes(data)
        case 7:
            cut = 8 * rng.randrange(1, len(data) // 8)
            victim.data = bytes(data[cut:] + data[:cut])
        case 8:
            victim.chunk.size = rng.choice([0, 15, victim.chunk.size + 16, 2**63, 2**64 - 16])
        case 9:
            del requests[index]
        case 10:
            requests.insert(index, victim)
        case 11:
            requests[index] = victim.SerializeToString()[: rng.randrange(len(data))]


def test_no_damaged_transaction_commits(client, update, a, b):
    version, state = client.status().weight_version, b.model.state_dict()
    for seed in range(150):
        rng = random.Random(seed)
        requests = transaction(state, staging=rng.choice([pb.STAGING_HOST, pb.STAGING_KV_POOL]))
        damage(requests, rng)
        with pytest.raises(SamplerError) as caught:
            update(requests)
        assert caught.value.code.name in ("INVALID_ARGUMENT", "DATA_LOSS"), (seed, caught.value)
    assert client.status().weight_version == version
    assert_identical(probe(client), a.fresh)
    assert update(transaction(state))[-1].committed.version == version + 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("words", [2, 16370, 16372, 16374, 1_000_002, 64 * 16372, 2_200_002])
def test_the_checksum_is_as_documented_and_notices_moves(words, device):
    rng = random.Random(words)
    data = rng.randbytes(8 * words)
    tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)
    expected = documented_checksum(data)
    assert chunks.checksum(tensor) == chunks.checksum(tensor, threads=2) == expected
    for distance in (2**power for power in range(20) if 2**power < words):
        swapped = tensor.view(torch.int64).clone()
        swapped[[0, distance]] = swapped[[distance, 0]]
        assert chunks.checksum(swapped.view(torch.uint8)) != expected


@pytest.mark.gpu
def test_a_checksum_takes_little_gpu_memory():
    chunk = torch.ones(2**30, dtype=torch.uint8, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    chunks.checksum(chunk)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 16 * 2**20


@pytest.mark.parametrize("size", [0, 1, 127, 128, 16384, 2**21 + 5])
def test_the_copy_free_framing_is_plain_protobuf(size):
    header, data = pb.UpdateRequest(chunk=pb.Chunk(size=size)), random.Random(size).randbytes(size)
    whole = pb.UpdateRequest(data=data, chunk=header.chunk)
    tensor = chunks.as_tensor(memoryview(data))
    assert chunks.serialize(header, tensor, io.BytesIO()) == whole.SerializeToString()
    data_last = header.SerializeToString() + pb.UpdateRequest(data=data).SerializeToString()
    for message in whole.SerializeToString(), data_last:
        request, view = framing.parse(message)
        assert (request.chunk.size, bytes(view)) == (size, data)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_reusing_a_buffer_leaves_earlier_messages_intact(device):
    buffer, rng, messages, expected = io.BytesIO(), random.Random(0), [], []
    for size in 4096, 4096, 16, 100_000, 0, 4096:
        header, data = pb.UpdateRequest(chunk=pb.Chunk(size=size)), rng.randbytes(size)
        tensor = chunks.as_tensor(memoryview(data)).to(device)
        messages.append(chunks.serialize(header, tensor, buffer))
        expected.append(pb.UpdateRequest(data=data, chunk=header.chunk).SerializeToString())
    assert messages == expected


def test_a_dropped_messages_memory_holds_the_next():
    header, buffer = pb.UpdateRequest(chunk=pb.Chunk(size=2**20)), io.BytesIO()
    data = torch.ones(2**20, dtype=torch.uint8)
    chunks.serialize(header, data, buffer)
    tracemalloc.start()
    try:
        chunks.serialize(header, data, buffer)
        assert tracemalloc.get_traced_memory()[1] < len(data) / 10
    finally:
        tracemalloc.stop()
