"""Both clients and the command line, against a real server."""

import asyncio
import inspect
import json
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from sampler.cli.main import main
from tests.checks import refused
from tests.processes import environment
from tests.serving.conftest import wait_until_idle
from tests.serving.test_abort import cut
from tests.serving.test_sampling import PROMPT, tokens
from trainer_bridge import AsyncSamplerClient, SamplerClient


def test_ids_may_be_lists_arrays_or_tensors(chatty):
    forms = [PROMPT, tuple(PROMPT), np.array(PROMPT, np.uint8), torch.tensor(PROMPT), iter(PROMPT)]
    for prompts in (forms, np.array([PROMPT] * 5), torch.tensor([PROMPT] * 5)):
        groups = chatty.client.generate(
            prompts, n=np.int64(1), max_new_tokens=torch.full([5], 3), seed=np.full(5, 7)
        )
        assert [group[0].prompt_ids for group in groups] == [PROMPT] * 5
        assert len(set(tokens(groups))) == 1
    assert chatty.client.generate([]) == chatty.client.score([]) == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prompts": "one text"}, "prompts must be a list"),
        ({"prompts": PROMPT}, "prompt 0 .* a list of its own"),
        ({"prompts": [{"role": "user", "content": "x"}]}, "prompt 0 .* a list of its own"),
        ({"prompts": [[1], [1.5]]}, "prompt 1 .* integers"),
        ({"prompts": [torch.ones(1, 3).long()]}, r"shape \[1, 3\]"),
        ({"prompts": [[2**32 + 5]]}, "out of range"),
        ({"prompts": [[{"content": "x"}]]}, "'role'"),
        ({"prompts": ["\ud800"]}, "Unicode"),
        ({"n": 2.5}, "n must be an integer"),
        ({"top_k": -2}, "top_k"),
        ({"seed": -1}, "seed"),
        ({"seed": [1, 2]}, "seed has 2 entries for 1 prompts"),
        ({"max_new_tokens": None}, "max_new_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"stop": [5]}, "stop string"),
    ],
)
def test_wrong_arguments_are_named(chatty, arguments, cause):
    with refused("INVALID_ARGUMENT", cause):
        chatty.client.generate(**{"prompts": [PROMPT], **arguments})


def test_stream_yields_each_rollout_while_the_others_run(chatty):
    stream = chatty.client.stream([PROMPT] * 3, max_new_tokens=[8000, 20, 1], ignore_eos=True)
    assert [next(stream).prompt_index for _ in range(2)] == [2, 1]
    assert chatty.client.status().queued_tokens == 8005
    stream.close()
    wait_until_idle(chatty.client)


def test_the_async_client_mirrors_every_call(chatty):
    for name, method in inspect.getmembers(SamplerClient, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            mirror = inspect.signature(getattr(AsyncSamplerClient, name))
            assert mirror.parameters == inspect.signature(method).parameters

    prompts, limits = [PROMPT, "goats"], {"max_new_tokens": 6, "ignore_eos": True}
    settings = {"n": 2, "seed": 4, "routes": True, **limits}
    expected = chatty.client.generate(prompts, **settings)

    async def run():
        async with AsyncSamplerClient(chatty.server.address) as client:
            assert tokens(await client.generate(prompts, **settings)) == tokens(expected)
            streamed = [rollout async for rollout in client.stream(prompts, **settings)]
            assert sorted(tokens([streamed])) == sorted(tokens(expected))
            rollout = expected[0][1]
            assert tokens([await client.resume([cut(rollout, 2)], **limits)]) == tokens([[rollout]])
            [score] = await client.score([PROMPT + rollout.token_ids])
            np.testing.assert_allclose(score.logprobs[-6:], rollout.logprobs, atol=1e-4)
            assert await client.abort() == 0
            await client.sleep()
            with refused("FAILED_PRECONDITION", "asleep"):
                await client.generate(prompts)
            await client.wake()
            version = await client.sync_weights(chatty.model)
            assert (await client.status()).weight_version == client.last_sync.version == version
            with refused("INVALID_ARGUMENT", "sequence 0"):
                await client.score([[999, 1]])
        with refused("FAILED_PRECONDITION", "closed"):
            await client.status()

    asyncio.run(run())


def test_an_async_score_gives_the_refusal_that_crossed_its_writes(chatty):
    async def run():
        async with AsyncSamplerClient(chatty.server.address) as client:
            for _ in range(20):
                with refused("INVALID_ARGUMENT", "sequence 0: 9000 tokens"):
                    await client.score([[5] * 9000] + [PROMPT] * 200)

    asyncio.run(run())


@pytest.mark.parametrize("way", ["cancel", "close"])
def test_an_async_score_that_ends_early_frees_its_work(chatty, way):
    async def run():
        async with AsyncSamplerClient(chatty.server.address) as client:
            scoring = asyncio.create_task(client.score([[5] * 2000] * 1000))
            while not (await client.status()).running:
                await asyncio.sleep(0.01)
            if way == "cancel":
                scoring.cancel()
                await asyncio.to_thread(wait_until_idle, chatty.client)
            else:
                await client.close()
                with refused("CANCELLED"):
                    await scoring

    before = chatty.client.status().computed_tokens
    asyncio.run(run())
    wait_until_idle(chatty.client)
    assert chatty.client.status().computed_tokens - before < 1_000_000


def test_a_cancelled_async_sync_is_never_committed(chatty):
    """Its trainer goes on training, so the rest would be read from later weights."""
    halfway, cancelled, released = (threading.Event() for _ in range(3))

    def weights():
        first, *rest = chatty.model.state_dict().items()
        yield first
        halfway.set()
        cancelled.wait(60)
        released.set()
        yield from rest

    async def run():
        async with AsyncSamplerClient(chatty.server.address) as client:
            version = await client.sync_weights(chatty.model)
            syncing = asyncio.create_task(client.sync_weights(weights()))
            await asyncio.to_thread(halfway.wait, 60)
            syncing.cancel()
            with pytest.raises(asyncio.CancelledError):
                await syncing
            cancelled.set()
            await asyncio.to_thread(released.wait, 60)
            assert client.last_sync.version == version
            assert await client.sync_weights(chatty.model) == version + 1

    asyncio.run(run())


def test_an_unreachable_server_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with refused("UNAVAILABLE", f"no sampler answers at {address}"):
            SamplerClient(address, connect_timeout=0.2)


FORKING = """
import multiprocessing, sys
from trainer_bridge import SamplerClient, SamplerError

def work(_):
    try:
        return client.status().state
    except SamplerError as error:
        return error.message

with SamplerClient(sys.argv[1]) as client:
    before = client.generate([[5]], max_new_tokens=4, seed=0)[0][0].token_ids
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(pool.map(work, range(2)))
    assert client.generate([[5]], max_new_tokens=4, seed=0)[0][0].token_ids == before
assert not {"torch", "transformers", "triton"} & set(sys.modules)
"""


def test_forked_workers_are_told_at_once_and_the_parent_goes_on(chatty):
    command = [sys.executable, "-c", FORKING, chatty.server.address]
    output = subprocess.check_output(command, env=environment(), text=True, timeout=120)
    assert output.count("does not survive a fork") == 2


def test_the_command_line_generates_and_reports_status(chatty, capsys):
    def run(*arguments):
        status = main([*arguments, "--address", chatty.server.address])
        return status, *capsys.readouterr()

    chat = [{"role": "user", "content": "goats"}]
    [[expected]] = chatty.client.generate([chat], max_new_tokens=5, seed=0)
    short = ("--max-new-tokens", "5", "--seed", "0")
    assert run("generate", "--chat", "goats", *short)[:2] == (0, expected.text + "\n")
    printed = json.loads(run("generate", "--ids", "5,6", "--routes", "--ignore-eos", *short)[1])
    assert printed["prompt_ids"] == [5, 6] and np.shape(printed["routes"]) == (6, 2, 2)
    status, out, error = run("generate", "--ids", "999")
    assert (status, out, error.count("\n")) == (1, "", 1) and "prompt 0" in error

    reported = json.loads(run("status", "--json")[1])
    assert (reported["state"], reported["bit_exact"], reported["vocab_size"]) == (
        "serving",
        False,
        320,
    )
    assert "weight_version" in run("status")[1]
