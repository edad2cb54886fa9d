"""What can never run is refused at the door, and every ending frees the work."""

import asyncio
import re
import signal
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest

from sampler.errors import OverloadedError
from sampler.frontend import limits
from sampler.frontend.queue import CallQueue
from sampler_protos.channels import Endpoint, open_channel
from sampler_protos.v1 import sampler_pb2 as pb
from tests.checks import assert_follows, refused
from tests.servers import patched, serve, wait_until
from tests.serving.conftest import MAX_MODEL_LEN, wait_until_idle
from tests.serving.test_sampling import PROMPT
from trainer_bridge import AsyncSamplerClient, SamplerClient, SamplerError

ENDLESS = {"max_new_tokens": 8000, "ignore_eos": True}


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([], "empty"),
        ([5] * MAX_MODEL_LEN, "8192"),
        ([5] * (MAX_MODEL_LEN + 1), "8193"),
        ("\x01" * MAX_MODEL_LEN, "8193"),
        ("x" * MAX_MODEL_LEN * 40, "bytes of text"),
        ([5, 320], "320"),
        ([-1], "-1"),
    ],
    ids=["empty", "full", "over", "long text", "huge text", "high id", "negative id"],
)
def test_one_impossible_prompt_refuses_the_call_before_any_work(chatty, prompt, cause):
    wait_until_idle(chatty.client)
    before = chatty.client.status().computed_tokens
    with refused("INVALID_ARGUMENT", f"prompt 1.*{cause}"):
        chatty.client.generate([PROMPT, prompt, PROMPT])
    status = chatty.client.status()
    assert (status.computed_tokens, status.waiting, status.queued_tokens) == (before, 0, 0)


def test_a_prompt_one_short_of_the_limit_yields_one_token(chatty):
    [long], [short] = chatty.client.generate(
        [[5] * (MAX_MODEL_LEN - 1), PROMPT], max_new_tokens=4, seed=0, ignore_eos=True, routes=True
    )
    assert (len(long.token_ids), long.finish_reason) == (1, "length")
    assert len(short.token_ids) == 4
    assert_follows(short, chatty.model)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"n": 0}, "n must"),
        ({"n": limits.MAX_SAMPLES + 1}, "samples per prompt"),
        ({"prompts": [[1]] * 100, "n": limits.MAX_SAMPLES}, "rollouts in one call"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"top_p": 1.5}, "top_p"),
        ({"stop": [""]}, "empty"),
        ({"stop": ["x" * 257]}, "bytes in a stop string"),
        ({"stop": ["x"] * 65}, "65 stop strings"),
        ({"stop_token_ids": [320]}, "stop token id 320"),
        ({"stop_token_ids": [1] * 4097}, "4097 stop token ids"),
    ],
)
def test_settings_out_of_range_are_refused_by_name(chatty, settings, cause):
    with refused("INVALID_ARGUMENT", cause):
        chatty.client.generate(**{"prompts": [PROMPT], **settings})


def test_too_many_prompts_are_refused(chatty):
    request = pb.GenerateRequest(prompts=[pb.Prompt()] * (limits.MAX_PROMPTS + 1))
    assert "65537 prompts" in chatty.stub.Generate(request).details()


def test_sequences_that_cannot_be_scored_are_refused_by_index(chatty):
    fits = np.tile([0, 1], (4, 2, 1))
    for sequence, routes in [
        ([], None),
        ([5] * (MAX_MODEL_LEN + 1), None),
        ([5, 999], None),
        (PROMPT, fits[:3]),
        (PROMPT, fits + 7),
        (PROMPT, fits * 0),
    ]:
        with refused("INVALID_ARGUMENT", "sequence 1"):
            chatty.client.score([PROMPT, sequence], routes=[fits, routes])


def test_a_thousand_cancelled_groups_leave_nothing_behind(chatty):
    address, rng = chatty.server.address, np.random.default_rng(0)

    async def give_up(client, way, delay):
        prompts = rng.integers(4, 320, (10, rng.choice([3, 300])))
        timeout = delay if way == "deadline" else None
        task = asyncio.create_task(client.generate(prompts, n=4, timeout=timeout, **ENDLESS))
        await asyncio.sleep(delay)
        if way == "cancel":
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            return
        if way == "disconnect":
            await client.close()
        with pytest.raises(SamplerError) as raised:
            await task
        assert raised.value.code.name == ("DEADLINE_EXCEEDED" if timeout else "CANCELLED")

    async def one(way):
        async with AsyncSamplerClient(address) as client:
            await give_up(client, way, rng.uniform(0.001, 0.4))

    async def wave():
        await asyncio.gather(*map(one, ["cancel", "deadline", "disconnect"] * 7))

    sizes, before = [], chatty.client.status()
    for _ in range(5):
        asyncio.run(wave())
        wait_until_idle(chatty.client)
        sizes.append(psutil.Process(chatty.server.process.pid).memory_info().rss)
    wait_until(lambda: chatty.client.status().kv_tokens_used == 0)
    assert chatty.client.status().computed_tokens > before.computed_tokens
    assert sizes[-1] - max(sizes[:2]) < 100 * 2**20
    assert "Traceback" not in chatty.server.log


@pytest.mark.parametrize("way", ["close", "drop", "close the client", "deadline"])
def test_a_blocking_stream_that_ends_early_frees_its_work(chatty, way):
    wait_until_idle(chatty.client)
    before = chatty.client.status().generated_tokens
    with SamplerClient(chatty.server.address) as client:
        timeout = 0.3 if way == "deadline" else None
        stream = client.stream([PROMPT], timeout=timeout, **ENDLESS)
        if timeout:
            with refused("DEADLINE_EXCEEDED"):
                next(stream)
        else:
            wait_until(lambda: client.status().running)
        if way == "close":
            stream.close()
        elif way == "drop":
            del stream
        elif way == "close the client":
            client.close()
        wait_until_idle(chatty.client)
    assert chatty.client.status().generated_tokens - before < 8000


def test_a_full_queue_pushes_back_until_there_is_room(wide):
    settings = {"max_new_tokens": 1995, "temperature": 0, "ignore_eos": True}
    with refused("INVALID_ARGUMENT", "202000 tokens in one call"):
        wide.client.generate([PROMPT], n=101, **settings)
    filling = wide.client.stream([PROMPT], n=100, **settings)
    wait_until(lambda: wide.client.status().queued_tokens == 200_000)
    with refused("RESOURCE_EXHAUSTED", "queue is full"):
        wide.client.generate([PROMPT], max_new_tokens=1)
    filling.close()
    wait_until_idle(wide.client)
    assert wide.client.generate([PROMPT], max_new_tokens=1)[0][0].token_ids


def test_a_client_that_stops_reading_stalls_no_one_and_is_dropped(wide):
    # Without `reuse_prompts` these come to 200 MB, far more than gRPC buffers.
    prompt = pb.Prompt(token_ids=np.full(500, 9, "<i4").tobytes())
    request = pb.GenerateRequest(prompts=[prompt], n=200, max_new_tokens=1, routes=True)
    unread = wide.stub.Generate(request)
    next(unread)
    assert wide.client.generate([PROMPT], max_new_tokens=1)[0][0].token_ids
    wait_until_idle(wide.client)
    with pytest.raises(grpc.RpcError, match="lay unread"):
        list(unread)
    assert unread.code().name == "RESOURCE_EXHAUSTED"


def peak_memory(server):
    """Since the last call."""
    folder = Path(f"/proc/{server.process.pid}")
    peak = int(re.search(r"VmHWM:\s*(\d+)", (folder / "status").read_text())[1]) * 1024
    (folder / "clear_refs").write_text("5")
    return peak


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x0a\x00" * 2**23, "prompts in one call"),
        (b"\x32\x00" * 2**23, "bytes of settings"),
        (b"\x0a\x85\x80\x80\x08\x1a\x80\x80\x80\x08" + b"\x0a\x00" * 2**23, "cannot fit"),
    ],
    ids=["prompts", "stop strings", "chat messages"],
)
def test_millions_of_empty_elements_are_refused_without_being_unpacked(chatty, data, cause):
    peak_memory(chatty.server)
    before = peak_memory(chatty.server)
    call = chatty.channel.unary_stream("/moe_sampler.v1.Sampler/Generate")(data)
    assert call.code().name == "INVALID_ARGUMENT" and cause in call.details()
    assert peak_memory(chatty.server) - before < 6 * len(data)


def test_no_text_is_tokenized_after_one_that_is_too_long(chatty):
    """The template would refuse the second."""
    with refused("INVALID_ARGUMENT", "prompt 0: 8193 tokens"):
        chatty.client.generate(["\x01" * MAX_MODEL_LEN, [{"role": "narrator", "content": ""}]])


def test_a_score_stream_is_admitted_as_it_is_read(wide):
    sequence, closing = pb.ScoreRequest(token_ids=bytes(4 * 2000)), threading.Event()

    def unfinished(count):
        yield from [sequence] * count
        closing.wait()

    try:
        first = wide.stub.Score(unfinished(60))
        wait_until(lambda: wide.client.status().queued_tokens == 120_000, timeout=20)
        assert wide.stub.Score(unfinished(60)).code().name == "RESOURCE_EXHAUSTED"
        first.cancel()
        wait_until_idle(wide.client)
        assert "202000 tokens in one call" in wide.stub.Score(unfinished(101)).details()
    finally:
        closing.set()


def test_by_default_waiting_prompts_cannot_fill_the_hosts_memory():
    queue, tokens = CallQueue(limits.QueueLimits()), 0
    with ExitStack() as calls, pytest.raises(OverloadedError, match="queued bytes"):
        while True:
            calls.enter_context(queue.open()).admit([2**20], [1], 2**20 * limits.BYTES_PER_TOKEN)
            tokens += 2**20
    prompt = np.arange(1000, 2000).tolist()
    per_token = (sys.getsizeof(prompt) + sum(map(sys.getsizeof, prompt))) / len(prompt)
    assert 0 < tokens * per_token < psutil.virtual_memory().total / 3


def test_the_first_of_many_calls_start_before_the_last_are_parsed():
    queue, stages = CallQueue(limits.QueueLimits()), []

    async def call():
        with queue.open() as queued:
            for stage in "parse", "check", "encode":
                await queued.prepare(stages.append, stage)

    async def burst():
        await asyncio.gather(*(call() for _ in range(256)))

    asyncio.run(burst())
    assert "parse" in stages[stages.index("encode") :]


@pytest.mark.slow
def test_thousands_of_calls_at_once_are_all_served_though_the_server_is_slow_to_accept_them(chatty):
    request = pb.GenerateRequest(prompts=[{"token_ids": bytes(4)}], max_new_tokens=1)
    # The signal stalls the event loop for longer than gRPC, by default, keeps a call waiting.
    stall = "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: time.sleep(35))"
    with (
        serve(chatty.folder, "--kv-tokens", 8192, command=patched(stall)) as server,
        open_channel(Endpoint(address=server.address)) as channel,
    ):
        generate = channel.unary_unary("/moe_sampler.v1.Sampler/Generate")
        generate(request.SerializeToString())
        server.process.send_signal(signal.SIGUSR1)
        calls = [generate.future(request.SerializeToString()) for _ in range(6000)]
        assert {call.code().name for call in calls} == {"OK"}
