"""A replica that rejoins copies another's weights. Both run in the test's process here."""

import asyncio
from contextlib import asynccontextmanager, closing

import pytest

from sampler.fleet.replica import History, Replica
from sampler.fleet.updates import copy_weights
from sampler.fleet.worker_service import ReplicaBackend
from sampler.options import EngineOptions
from sampler.scheduling.requests import ScoreRequest
from sampler_protos.channels import Endpoint, create_server
from sampler_protos.replica_pb2 import Introduction
from tests.engines import random_tokens, run
from tests.tiny import MOE_FAMILIES, save_tiny


@asynccontextmanager
async def replica(folder, expert_dtype):
    options = {"device": "cpu", "kv_tokens": 256, "expert_dtype": expert_dtype}
    with closing(ReplicaBackend(EngineOptions(model=str(folder), **options))) as backend:
        server = create_server()
        backend.attach(server)
        endpoint = Endpoint(address=f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
        await server.start()
        handle = Replica(0, endpoint, Introduction(), 60, History())
        yield handle, backend._engine
        await handle.channel.close()
        await server.stop(0)


@pytest.mark.parametrize(
    ("family", "expert_dtype"), [("gpt_oss", "auto"), *((name, "fp8") for name in MOE_FAMILIES)]
)
def test_copied_weights_give_the_same_bits(tmp_path, family, expert_dtype):
    def score(engine):
        [completion] = run(engine, ScoreRequest(tokens=random_tokens(40)))
        return completion.logprobs.tolist()

    async def main():
        async with (
            replica(tmp_path / "0", expert_dtype) as (source, original),
            replica(tmp_path / "1", expert_dtype) as (joiner, copy),
        ):
            assert score(copy) != score(original)
            await copy_weights(source, [joiner], version=3)
            assert (score(copy), copy.weight_version) == (score(original), 3)

    for seed in (0, 1):
        save_tiny(tmp_path / str(seed), family, seed)
    asyncio.run(main())
