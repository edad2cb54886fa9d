"""When "auto" gives up a GPU transport, and for how long. Stand-ins play CUDA and NCCL."""

import warnings
from types import SimpleNamespace

import grpc
import pytest

from sampler_protos.transfer import ipc, nccl
from tests.checks import refused
from tests.trainer_bridge.sync.cases import assert_identical, probe
from trainer_bridge import SamplerError
from trainer_bridge.sync import transports


def choose(monkeypatch, transport):
    monkeypatch.setattr(transports, "choose", lambda *_: transport)
    monkeypatch.setattr(transports, "bucket_size", lambda *_: 2**20)


@pytest.mark.parametrize(
    ("cause", "tries", "span"),
    [
        ("cuMemAlloc_v2 failed: CUDA_ERROR_OUT_OF_MEMORY", 3, "this time"),
        ("cuIpcOpenMemHandle_v2 failed: CUDA_ERROR_OUT_OF_MEMORY", 3, "this time"),
        ("cuIpcGetMemHandle failed: CUDA_ERROR_NOT_SUPPORTED", 1, "from now on"),
    ],
)
def test_only_a_lasting_cause_is_remembered(client, b, monkeypatch, cause, tries, span):
    def export_bucket(size, device):
        raise SamplerError(grpc.StatusCode.ABORTED, cause)

    choose(monkeypatch, "ipc")
    monkeypatch.setattr(ipc, "export_bucket", export_bucket)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            client.sync_weights(b.model.named_parameters())
    assert [str(each.message) for each in caught] == [f"{cause}; syncing over gRPC {span}"] * tries
    assert_identical(probe(client), b.fresh)


def test_two_versions_of_nccl_are_both_named(client, b, monkeypatch):
    def get_version(pointer):
        pointer._obj.value = 22809
        return 0

    def describe(request, timeout):
        description = real_describe(request, timeout=timeout)
        description.nccl_version = "2.27.5"
        return description

    choose(monkeypatch, "nccl")
    monkeypatch.setattr(nccl, "_nccl", lambda: SimpleNamespace(ncclGetVersion=get_version))
    stub = client._connection.sender()._stub
    real_describe, stub.Describe = stub.Describe, describe
    both = "the trainer has version 2.28.9 and the sampler 2.27.5"
    with refused("ABORTED", both):
        client.sync_weights(b.model, transport="nccl")
    with pytest.warns(UserWarning, match=f"{both}.* from now on"):
        client.sync_weights(b.model)
    assert_identical(probe(client), b.fresh)
