"""A replica that rejoins copies another's weights. Both run in the test's process here."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from sampler.api import ScoreRequest
from sampler.fleet.remote import RemoteEngine
from sampler.fleet.replica import History, Replica
from sampler.fleet.weights import FleetWeights
from sampler.serving.replica import ReplicaService
from sampler_protos.channels import Endpoint, create_server
from tests.engines import random_tokens, run, start_engine
from tests.tiny import MOE_FAMILIES, save_tiny, sizes_for


@asynccontextmanager
async def replica(folder, expert_dtype):
    with start_engine(folder, kv_tokens=256, expert_dtype=expert_dtype) as engine:
        server = create_server()
        ReplicaService(engine).add_to(server)
        endpoint = Endpoint(address=f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
        await server.start()
        remote = RemoteEngine(endpoint)
        yield Replica(remote, await remote.call("introduce"), 60, History()), engine
        await remote.close()
        await server.stop(0)


@pytest.mark.parametrize(
    ("family", "expert_dtype"),
    [
        ("gpt_oss", "auto"),
        *((name, "fp8") for name in MOE_FAMILIES),
        *((name, "bf12") for name in ("mixtral", "gpt_oss", "llama4_text")),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_copied_weights_give_the_same_bits(tmp_path, monkeypatch, family, expert_dtype):
    # So that chunks begin and end inside tensors.
    monkeypatch.setattr("sampler.weight_sync.engine._EXPORT_BYTES", 50_000)

    def score(engine):
        [completion] = run(engine, ScoreRequest(tokens=random_tokens(40)))
        return completion.logprobs.tolist()

    async def main():
        async with (
            replica(tmp_path / "0", expert_dtype) as (source, original),
            replica(tmp_path / "1", expert_dtype) as (joiner, copy),
        ):
            assert score(copy) != score(original)
            weights = FleetWeights([source, joiner])
            weights.version, joiner.current = 3, False
            await asyncio.to_thread(weights.catch_up)
            assert joiner.ready
            assert (score(copy), copy.status().weight_version) == (score(original), 3)

    for seed in (0, 1):
        save_tiny(tmp_path / str(seed), family, seed, **sizes_for(expert_dtype))
    asyncio.run(main())
