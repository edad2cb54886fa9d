"""Two NCCL ranks on one card, with CUDA graphs, against one rank."""

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from sampler.placement.files import read_profile
from tests.checks import assert_same_bits, refused
from tests.gpu import assert_nothing_leaks
from tests.parallel.cases import (
    PROMPTS,
    cli,
    generate,
    generating,
    move,
    write_plan,
)
from tests.servers import Shared, serve, wait_until, wait_until_gone
from tests.tiny import save_tiny, tiny_model
from tests.trainer_bridge.sync.cases import failing_halfway
from trainer_bridge import SamplerClient

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("ranks")]

FAMILY = "qwen3_moe"
SHAPE = {"num_experts_per_tok": 4}  # With more than two terms, the order of a sum can show.
PLANS = [
    [[0, 0, 0, 0, 1, 1, 1, 1]] * 2,
    [[1, 0, 1, 1, 0, 1, 1, 1], [0, 0, 1, 0, 0, 0, 1, 0]],
    [[1] * 8, [0, 1] * 4],
]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One rank; two that hold just their share; two with room for every plan."""
    folder = tmp_path_factory.mktemp("a")
    save_tiny(folder, FAMILY, **SHAPE)
    common = "--dtype", "bfloat16", "--kv-tokens", 16384, "--max-running", 8
    common += "--max-step-tokens", 64
    two = "--device", "cuda:0,0", "--expert-parallel", 2
    flags = {
        "single": ("--device", "cuda"),
        "placed": (*two, "--placement", write_plan(folder / "plan.json", PLANS[1])),
        "roomy": (*two, "--max-experts", 8, "--metrics-port", 0),
    }
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(Shared(partial(serve, folder, *common, *own, wait=False)))
            for name, own in flags.items()
        }


@pytest.fixture
def connect(shared):
    """Gives each named server with a client, on the checkpoint's weights. They load together."""

    def with_client(server):
        stack.callback(server.print_log)
        server.wait_for_log("Serving ")
        client = stack.enter_context(SamplerClient(server.address))
        if client.status().weight_version:
            client.sync_weights(tiny_model(FAMILY, **SHAPE), version=0)
        return SimpleNamespace(server=server, client=client)

    def connect(*names):
        servers = [shared[name].get() for name in names]
        return [with_client(server) for server in servers]

    with ExitStack() as stack:
        yield connect


def assert_agree(ranks, single):
    clients = ranks.client, single.client
    assert_same_bits(*(generate(client, max_new_tokens=12, top_p=0.9) for client in clients))
    [score], [expected] = (client.score(PROMPTS[2:]) for client in clients)
    assert score.logprobs.tobytes() == expected.logprobs.tobytes()


def test_three_placements_give_the_bits_of_one_rank(connect, tmp_path):
    single, placed, roomy = connect("single", "placed", "roomy")
    assert placed.client.status().bit_exact
    assert_agree(placed, single)
    for plan in PLANS:
        assert move(roomy.server, tmp_path, plan) == 0
        assert_agree(roomy, single)


@pytest.mark.parametrize(("seed", "transport"), [(1, "grpc"), (2, "ipc")])
def test_a_move_and_then_a_sync_give_the_bits_of_one_rank(connect, tmp_path, seed, transport):
    single, roomy = connect("single", "roomy")
    with generating(roomy.client):
        assert move(roomy.server, tmp_path, PLANS[seed - 1]) == 0
    model = tiny_model(FAMILY, seed, **SHAPE).cuda()
    single.client.sync_weights(model)
    roomy.client.sync_weights(model, transport=transport)
    assert_agree(roomy, single)


@pytest.mark.gpu_alone
def test_memory_is_flat_on_every_rank_over_200_syncs(connect):
    single, roomy = connect("single", "roomy")
    client, model = roomy.client, tiny_model(FAMILY, 3, **SHAPE).cuda()
    processes = psutil.Process(roomy.server.process.pid), *roomy.server.children()

    def sync(count):
        for index in range(count):
            options = {"staging": ["auto", "gpu", "host"][index % 3]}
            if index % 5 == 0:
                with pytest.raises(OSError):
                    client.sync_weights(failing_halfway(model), bucket_bytes=100_000, **options)
            else:
                client.sync_weights(model, **options)

    # The first timing of the ranks allocates, and comes soon after the start.
    wait_until(lambda: ("rank_speed", "0", "0") in roomy.server.metrics(), timeout=70)
    assert_nothing_leaks(processes, sync, warm_up=15, count=200)
    single.client.sync_weights(model)
    assert_agree(roomy, single)


def test_sleep_and_wake_change_no_bit(connect):
    single, roomy = connect("single", "roomy")
    roomy.client.sleep()
    roomy.client.wake()
    assert_agree(roomy, single)


def test_the_kernel_is_timed_on_every_rank_between_steps(connect, tmp_path):
    single, placed, roomy = connect("single", "placed", "roomy")
    out = tmp_path / "profile.json"
    for server, ranks in (single.server, 1), (placed.server, 2), (roomy.server, 2):
        assert cli(server, "profile", "--out", out, "--tokens", 8, "--seconds", 0.1) == 0
        profile = read_profile(out)
        assert len(profile.devices) == len(profile.rest.sequences) == ranks
        assert all(load % profile.tile == 0 for load in profile.load)
    assert_agree(roomy, single)


def test_the_metrics_have_every_ranks_speed(connect):
    [roomy] = connect("roomy")
    wait_until(lambda: ("rank_speed", "0", "0") in roomy.server.metrics(), timeout=70)
    metrics = roomy.server.metrics()
    assert metrics["rank_speed", "0", "0"] * metrics["rank_speed", "1", "0"] == pytest.approx(1)
    assert "Could not time" not in roomy.server.log


def test_a_server_ends_in_order(shared, request, connect):
    request.addfinalizer(shared["placed"].close)
    [placed] = connect("placed")
    ranks = placed.server.children()
    placed.server.process.terminate()
    assert placed.server.process.wait(60) == 0, placed.server.log
    wait_until_gone(ranks)


def test_a_dead_rank_fails_calls(shared, request, connect):
    request.addfinalizer(shared["roomy"].close)
    [roomy] = connect("roomy")
    [rank] = [each for each in roomy.server.children() if "-m" in each.cmdline()]
    with generating(roomy.client) as future:
        rank.kill()
        with refused("INTERNAL", "rank 1 has died"):
            future.result(timeout=20)
    assert roomy.server.process.wait(60) == 1
