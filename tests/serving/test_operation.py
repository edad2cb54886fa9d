"""A server from start to end: start-up errors, health, metrics, the log, drain and crash."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from sampler.cli.main import main
from sampler.serving.health import STATES
from sampler_protos.channels import Endpoint, open_channel
from tests.checks import assert_follows, refused
from tests.parallel.cases import move
from tests.servers import failed_start, patched, serve, wait_until, wait_until_gone
from tests.serving.conftest import wait_until_idle
from tests.serving.test_sampling import PROMPT
from tests.trainer_bridge.sync.cases import stalled_sync
from trainer_bridge import SamplerClient

SAMPLER = "moe_sampler.v1.Sampler"
SERVING = health_pb2.HealthCheckResponse.SERVING


def healthy(address):
    """The names for which the standard health service says SERVING."""
    with open_channel(Endpoint(address=address)) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        return {
            name
            for name in ["", SAMPLER, *(f"state/{state}" for state in STATES)]
            if check(health_pb2.HealthCheckRequest(service=name)).status == SERVING
        }


def test_a_taken_port_is_found_before_the_model_loads(chatty):
    host, port = chatty.server.address.split(":")
    assert host == "127.0.0.1"
    assert failed_start(chatty.folder, "--port", port) == [
        f"moe-sampler serve: cannot listen at 127.0.0.1:{port}: Address already in use"
    ]
    [message] = failed_start(chatty.folder, "--metrics-port", port)
    assert "cannot serve metrics" in message


def test_bad_access_settings_are_one_line(tmp_path):
    junk = tmp_path / "junk.pem"
    junk.write_text("not a certificate")
    for flags, cause in [
        (["--host", "0.0.0.0"], "not a loopback address"),
        (["--token-file", tmp_path / "absent"], "cannot read the token file"),
        (["--tls-cert", junk, "--tls-key", junk], "not a PEM certificate"),
    ]:
        [message] = failed_start(tmp_path, *flags)
        assert cause in message


def test_a_missing_model_is_one_line(tmp_path):
    loading, message = failed_start(tmp_path / "absent", plain=True)
    assert "Loading" in loading
    assert message.startswith("moe-sampler serve: ") and "absent" in message


SLOW_LOAD = """
import subprocess, sys, types
def load(*options):
    subprocess.run(["sleep", "300"])
sys.modules["sampler.engine.core"] = types.SimpleNamespace(Engine=load)
"""


def test_a_loading_server_says_so_and_a_signal_leaves_no_child():
    with serve("slow", command=patched(SLOW_LOAD), wait=False) as server:
        assert healthy(server.address) == {"state/loading"}
        with SamplerClient(server.address, wait_for_model=False) as client:
            assert client.status().state == "loading"
            for call in (lambda: client.generate([PROMPT]), client.wake):
                with refused("UNAVAILABLE", "still loading"):
                    call()
        [child] = wait_until(psutil.Process(server.process.pid).children)
        server.process.terminate()
        assert server.process.wait(60) == 0
        wait_until_gone([child])


def test_health_tells_serving_asleep_and_updating_apart(chatty):
    client, address = chatty.client, chatty.server.address
    assert healthy(address) == {"", SAMPLER, "state/serving"}
    request = health_pb2.HealthCheckRequest(service="state/asleep")
    watch = health_pb2_grpc.HealthStub(chatty.channel).Watch(request, timeout=60)
    assert next(watch).status != SERVING
    client.sleep()
    try:
        assert next(watch).status == SERVING
        assert healthy(address) == {"", "state/asleep"}
    finally:
        watch.cancel()
        client.wake()

    # The update has to wait for this rollout.
    running = client.stream([PROMPT], max_new_tokens=8000, ignore_eos=True)
    wait_until(lambda: client.status().running)
    with ThreadPoolExecutor() as pool:
        syncing = pool.submit(client.sync_weights, chatty.model)
        wait_until(lambda: client.status().state == "updating")
        assert healthy(address) == {"", SAMPLER, "state/updating"}
        running.close()
        assert syncing.result() == client.status().weight_version
    assert client.status().last_sync_seconds > 0


def test_metrics_and_the_log_count_the_work(chatty):
    wait_until_idle(chatty.client)
    before = chatty.server.metrics()
    chatty.client.generate([PROMPT], n=3, max_new_tokens=50, ignore_eos=True)
    with refused("INVALID_ARGUMENT"):
        chatty.client.generate([[]])
    wait_until_idle(chatty.client)
    after = chatty.server.metrics()
    for key, rise in [
        (("generated_tokens_total",), 150),
        (("calls_total", "OK", "Generate"), 1),
        (("calls_total", "INVALID_ARGUMENT", "Generate"), 1),
    ]:
        assert after[key] - before.get(key, 0) == rise
    assert after["kv_tokens",] == 32768
    assert (after["state", "serving"], after["state", "asleep"]) == (1, 0)
    chatty.server.wait_for_log(r"serving, version \d+: [1-9]\d* tokens/s generated.* KV \d+% used")


def test_sigterm_lets_calls_finish_and_a_second_returns_the_rest_partial(chatty):
    flags = "--drain-seconds", 500, "--kv-tokens", 16384
    with (
        serve(chatty.folder, *flags, plain=True, wait=False) as server,
        SamplerClient(server.address, connect_timeout=5) as client,
    ):
        assert client.status().state == "serving"
        stream = client.stream([PROMPT] * 2, max_new_tokens=[300, 8000], ignore_eos=True)
        wait_until(lambda: client.status().running)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: client.status().state == "draining")
        assert healthy(server.address) == {"state/draining"}
        with refused("UNAVAILABLE", "draining"):
            client.generate([PROMPT])
        assert next(stream).finish_reason == "length"

        server.process.send_signal(signal.SIGTERM)
        [partial] = stream
        assert partial.finish_reason == "abort" and len(partial.token_ids) >= 299
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log and "Cannot" not in server.log


CRASHING = """
import signal, torch
signal.signal(signal.SIGUSR1, lambda *_: setattr(torch.Tensor, "__getitem__", lambda *_: 1 / 0))
"""


def test_an_engine_crash_fails_every_open_call_and_the_process(chatty):
    with (
        serve(chatty.folder, "--kv-tokens", 32768, command=patched(CRASHING), plain=True) as server,
        SamplerClient(server.address) as client,
        open_channel(Endpoint(address=server.address)) as channel,
    ):
        request = health_pb2.HealthCheckRequest(service="state/failed")
        watch = health_pb2_grpc.HealthStub(channel).Watch(request)
        assert next(watch).status != SERVING
        streams = [client.stream([PROMPT], max_new_tokens=8000, ignore_eos=True) for _ in range(3)]
        wait_until(lambda: client.status().running == 3)
        server.process.send_signal(signal.SIGUSR1)
        for stream in streams:
            with refused("INTERNAL", "engine crashed.*ZeroDivisionError"):
                next(stream)
        assert next(watch).status == SERVING
        watch.cancel()
        assert server.process.wait(60) == 1
        assert "ZeroDivisionError" in server.log


def test_health_says_no_to_generation_during_a_sync_in_sleep(chatty):
    client = chatty.client
    client.sleep()
    try:
        with stalled_sync(client, chatty.model) as sync:
            wait_until(lambda: client.status().state == "updating")
            assert healthy(chatty.server.address) == {"", "state/updating"}
        sync.result()
    finally:
        client.wake()


def test_the_log_has_refusals_and_aborts_but_nothing_while_idle(chatty):
    time.sleep(1.1)  # The last status line covers earlier work.
    start = len(chatty.server.log)
    with refused("INVALID_ARGUMENT"):
        chatty.client.generate([PROMPT, []])
    chatty.client.abort()
    time.sleep(1.1)
    refusal, abort = chatty.server.log[start:].splitlines()
    assert "Generate" in refusal and "INVALID_ARGUMENT" in refusal and "prompt 1" in refusal
    assert "Aborted 0 rollouts" in abort


def test_a_read_only_server_generates_and_scores_but_refuses_every_change(chatty, tmp_path, capsys):
    with (
        serve(chatty.folder, "--read-only", "--kv-tokens", 1024) as server,
        SamplerClient(server.address) as client,
    ):
        for change in lambda: client.sync_weights(chatty.model), client.sleep:
            with refused("FAILED_PRECONDITION", "--read-only"):
                change()
        assert move(server, tmp_path, [[0] * 8] * 2) == 1
        assert "--read-only" in capsys.readouterr().err
        [[rollout]] = client.generate([PROMPT], max_new_tokens=3, routes=True)
        assert_follows(rollout, chatty.model)
        assert len(client.score([PROMPT])[0].logprobs) == len(PROMPT) - 1
        status = client.status()
        assert (status.read_only, status.state, status.weight_version) == (True, "serving", 0)
    assert main(["serve", "m", "--read-only", "--rebalance-seconds", "5"]) == 1
    assert "--rebalance-seconds" in capsys.readouterr().err
