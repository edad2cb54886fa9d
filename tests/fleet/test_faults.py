"""Faults that strike several replicas at once. No finished work, and no synced weight, is lost."""

import signal
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from tests.checks import refused
from tests.fleet import cases
from tests.fleet.cases import assert_versions_hold, in_order, new_prompts, prompts
from tests.servers import serve, wait_until
from tests.tiny import save_tiny, tiny_model
from trainer_bridge import SamplerClient

pytestmark = pytest.mark.slow

TIMEOUT = 6
CALL = {"n": 2, "max_new_tokens": 600, "seed": 1, "ignore_eos": True}
# Replicas inherit this, and crash their engine on the signal.
CRASHING = """
import signal, sys, torch
signal.signal(signal.SIGUSR1, lambda *_: setattr(torch.Tensor, "__getitem__", lambda *_: 1 / 0))
if sys.argv[1] == "replica":
    from sampler.serving.replica import main
else:
    from sampler.cli.main import main
    from sampler.fleet import processes
    processes.COMMAND = *sys.orig_argv[:3], "replica"
raise SystemExit(main())
"""
BROKEN_DISPATCH = """
from sampler.cli.main import main
from sampler.fleet.dispatch import Dispatcher
Dispatcher.submit = lambda *_: 1 / 0
raise SystemExit(main())
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder, synced = tmp_path_factory.mktemp("fleet"), tiny_model("qwen3_moe", 1)
    save_tiny(folder, "qwen3_moe")
    flags = "--replicas", 3, "--replica-timeout", TIMEOUT, "--kv-tokens", 8192
    command = sys.executable, "-c", CRASHING
    with (
        serve(folder, *flags, command=command, plain=True) as server,
        SamplerClient(server.address) as client,
    ):
        client.sync_weights(synced)
        yield server, client, synced


@contextmanager
def all_finishing(running):
    """The block runs while all replicas generate. It gets their processes."""
    server, client, synced = running
    cases.wait_until_whole(client)
    # A replica has room for 7 groups, so each gets some however slow it seems.
    stream = client.stream(new_prompts(15), **CALL)
    cases.wait_until_generating(client, range(3))
    yield [cases.replica_process(server, index) for index in range(3)]
    rollouts = in_order(stream)
    assert [len(rollout.token_ids) for rollout in rollouts] == [600] * 30
    assert_versions_hold(rollouts[::4], {1: synced})


def restarts(client):
    return sum(replica.restarts for replica in client.status().replicas)


def test_two_replicas_are_killed_together(running):
    with all_finishing(running) as replicas:
        for replica in replicas[:2]:
            replica.suspend()
        for replica in replicas[:2]:
            replica.kill()


def test_two_replicas_freeze_a_second_apart(running):
    with all_finishing(running) as replicas:
        replicas[0].suspend()
        time.sleep(1)
        replicas[1].suspend()


def test_the_whole_job_is_paused_beyond_the_timeout(running):
    server, client, _ = running
    with all_finishing(running) as replicas:
        before, job = restarts(client), [*replicas, psutil.Process(server.process.pid)]
        for process in job:  # The front end last, so that it is paused while it awaits answers.
            process.suspend()
            time.sleep(0.15)
        time.sleep(TIMEOUT + 1)
        for process in reversed(job):
            process.resume()
            time.sleep(0.15)
    assert restarts(client) == before


def test_an_engine_crashes_while_calls_arrive(running):
    client = running[1]
    with all_finishing(running) as replicas:
        before = restarts(client)
        # The calls that it is given while stopped reach it as its engine crashes.
        replicas[0].suspend()
        streams = [client.stream(prompts(1), max_new_tokens=2, ignore_eos=True) for _ in range(120)]
        time.sleep(0.5)
        replicas[0].send_signal(signal.SIGUSR1)
        replicas[0].resume()
        assert [r.finish_reason for stream in streams for r in stream] == ["length"] * 120
    wait_until(lambda: restarts(client) == before + 1)


def test_an_error_in_dispatch_ends_the_server_instead_of_leaving_calls_to_wait(tmp_path):
    save_tiny(tmp_path, "qwen3_moe")
    command, flags = (sys.executable, "-c", BROKEN_DISPATCH), ("--replicas", 2, "--kv-tokens", 256)
    with (
        serve(tmp_path, *flags, command=command, plain=True) as server,
        SamplerClient(server.address) as client,
    ):
        with refused("INTERNAL", "division by zero"):
            client.generate([[5]], max_new_tokens=1, timeout=30)
        assert server.process.wait(30) == 1
