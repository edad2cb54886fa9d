"""Replicas as actors on a real Ray cluster, on loopback."""

import importlib.util
import subprocess
import sys
import tempfile

import pytest

from tests.checks import refused
from tests.fleet import cases
from tests.fleet.cases import assert_versions_hold, flat, prompts
from tests.processes import environment
from tests.servers import failed_start, serve, wait_until, wait_until_gone
from tests.tiny import save_tiny, tiny_model
from trainer_bridge import SamplerClient

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the extra `ray`"),
]

LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: listen on 127.0.0.1 alone.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # By default, other tests can keep its workers from starting.
}


@pytest.fixture(scope="module")
def cluster():
    command = [sys.executable, "-m", "tests.fleet.ray_cluster"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,  # Short, for the sockets in it.
        subprocess.Popen([*command, folder], env=environment(**LOOPBACK), **pipes) as head,
    ):
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address


def test_actors_serve_rejoin_and_end_with_the_front_end(cluster, tmp_path):
    save_tiny(tmp_path, "granitemoe")
    b = tiny_model("granitemoe", 1)
    flags = ["--replicas", 2, "--ray-address", cluster, "--kv-tokens", 4096]
    with (
        serve(tmp_path, *flags, env=LOOPBACK, plain=True) as server,
        SamplerClient(server.address) as client,
    ):
        first = cases.replica_process(server, 0)
        assert "ray::" in first.parent().cmdline()[0]
        with refused("UNAUTHENTICATED"):  # Though the front end itself has no token.
            SamplerClient(cases.replica_address(server, 0))

        assert client.sync_weights(b) == 1
        first.parent().kill()  # The actor.
        wait_until(lambda: client.status().replicas[0].restarts)
        cases.wait_until_whole(client)
        assert_versions_hold(
            flat(client.generate(prompts(8), max_new_tokens=4, routes=True)), {1: b}
        )
        wait_until(lambda: all(replica.generated_tokens for replica in client.status().replicas))

        replicas = [first, *(cases.replica_process(server, index) for index in (0, 1))]
        server.process.kill()
        wait_until_gone(replicas)


def test_a_cluster_that_is_too_small_is_refused(cluster, tmp_path):
    message = failed_start(
        tmp_path, "--replicas", 3, "--ray-address", cluster, plain=True, **LOOPBACK
    )[-1]
    assert message.endswith("the Ray cluster has room for 2 replicas of 1 CPU, not 3")


def test_a_cluster_whose_room_is_held_by_another_job_gives_the_cause(cluster, tmp_path):
    save_tiny(tmp_path, "granitemoe")
    flags = ["--replicas", 2, "--ray-address", cluster, "--kv-tokens", 4096]
    with serve(tmp_path, *flags, env=LOOPBACK, plain=True):
        message = failed_start(tmp_path, *flags, "--replica-timeout", 3, plain=True, **LOOPBACK)[-1]
    assert "0 CPUs and 0 GPUs are free" in message and "--replica-timeout 3" in message
    assert "other jobs" in message and "RAY_worker_niceness=0" in message
