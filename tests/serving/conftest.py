"""Two servers that most tests here share, because each takes seconds to start."""

from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import pytest
import torch

from sampler_protos.v1.sampler_pb2_grpc import SamplerStub
from tests.servers import serve, wait_until
from tests.serving.tokenizer import VOCAB_SIZE, byte_level_tokenizer
from tests.tiny import save_tiny, tiny_model
from trainer_bridge import SamplerClient

MAX_MODEL_LEN = 8192
NAN_TOKEN = 210
WIDE_LIMITS = {"--max-queued-tokens": 200_000, "--max-unread-bytes": 8 * 2**20}


@contextmanager
def served(folder, *flags, **facts):
    """`stub` is on a channel with gRPC's default options."""
    with (
        serve(folder, *flags) as server,
        SamplerClient(server.address) as client,
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        stub = SamplerStub(channel)
        yield SimpleNamespace(
            folder=folder, server=server, client=client, channel=channel, stub=stub, **facts
        )


@pytest.fixture(scope="package")
def chatty(tmp_path_factory):
    """A model with a tokenizer."""
    folder = tmp_path_factory.mktemp("chatty")
    model = save_tiny(
        folder, "qwen3_moe", vocab_size=VOCAB_SIZE, max_position_embeddings=MAX_MODEL_LEN
    )
    tokenizer = byte_level_tokenizer()
    tokenizer.save_pretrained(folder)
    flags = ["--kv-tokens", 32768, "--metrics-port", 0, "--log-interval", 1]
    with served(folder, *flags, model=model, tokenizer=tokenizer) as running:
        yield running


@pytest.fixture(scope="package")
def wide(tmp_path_factory):
    """No tokenizer, tight limits, a token that gives NaN, and 2 KiB of routes a position."""
    folder = tmp_path_factory.mktemp("wide")
    model = tiny_model(
        "olmoe",
        hidden_size=32,
        intermediate_size=16,
        num_experts=512,
        num_experts_per_tok=260,
        num_hidden_layers=4,
    )
    with torch.no_grad():
        model.model.embed_tokens.weight[NAN_TOKEN] = torch.nan
        model.lm_head.weight[NAN_TOKEN] = 0  # Never the greedy choice.
    model.save_pretrained(folder)
    limits = [word for pair in WIDE_LIMITS.items() for word in pair]
    flags = ["--kv-tokens", 8192, "--max-model-len", 2048, "--reader-patience", 3, *limits]
    with served(folder, *flags, model=model) as running:
        yield running


@pytest.fixture(autouse=True)
def idle_servers(request):
    """A call that the last test cancelled may still be winding down."""
    for name in {"chatty", "wide"} & set(request.fixturenames):
        wait_until_idle(request.getfixturevalue(name).client)


def wait_until_idle(client):
    def idle():
        status = client.status()
        return not (status.running or status.waiting or status.queued_tokens or status.unread_bytes)

    wait_until(idle)
