"""Two NCCL ranks on one card, with CUDA graphs, against one rank."""

from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from sampler.placement.files import read_profile
from tests.parallel.cases import (
    PROMPTS,
    cli,
    descendants,
    generate,
    generating,
    move,
    write_plan,
)
from tests.servers import serve, wait_until, wait_until_gone
from tests.tiny import save_tiny, tiny_model
from tests.trainer_bridge.sync.cases import failing_halfway, refused
from tests.trainer_bridge.sync.test_gpu import gpu_mib
from trainer_bridge import SamplerClient

pytestmark = pytest.mark.gpu

FAMILY = "qwen3_moe"
SHAPE = {"num_experts_per_tok": 4}  # With more than two terms, the order of a sum can show.
PLANS = [
    [[0, 0, 0, 0, 1, 1, 1, 1]] * 2,
    [[1, 0, 1, 1, 0, 1, 1, 1], [0, 0, 1, 0, 0, 0, 1, 0]],
    [[1] * 8, [0, 1] * 4],
]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """One rank; two that hold just their share; two with room for every plan."""
    folder = tmp_path_factory.mktemp("a")
    save_tiny(folder, FAMILY, **SHAPE)
    common = "--dtype", "bfloat16", "--kv-tokens", 16384, "--max-running", 8
    common += "--max-step-tokens", 64
    two = "--device", "cuda:0,0", "--expert-parallel", 2
    flags = [
        ("--device", "cuda"),
        (*two, "--placement", write_plan(folder / "plan.json", PLANS[1])),
        (*two, "--max-experts", 8, "--metrics-port", 0),
    ]
    with ExitStack() as stack:
        servers = [stack.enter_context(serve(folder, *common, *own, wait=False)) for own in flags]
        for server in servers:
            server.wait_for_log("Serving ", timeout=90)
        yield servers


@pytest.fixture(autouse=True)
def logs_on_failure(servers):
    yield
    for server in servers[1:]:
        print(server.log[-4000:])


@pytest.fixture(scope="module")
def clients(servers):
    with ExitStack() as stack:
        yield [stack.enter_context(SamplerClient(server.address)) for server in servers]


def assert_same_bits(client, single):
    options = {"max_new_tokens": 12, "top_p": 0.9}
    for rollout, expected in zip(*(generate(c, **options) for c in (client, single)), strict=True):
        assert rollout.token_ids == expected.token_ids
        assert np.array_equal(rollout.routes, expected.routes)
        assert rollout.logprobs.tobytes() == expected.logprobs.tobytes()
    [score], [expected] = (each.score(PROMPTS[2:]) for each in (client, single))
    assert score.logprobs.tobytes() == expected.logprobs.tobytes()


def test_three_placements_give_the_bits_of_one_rank(servers, clients, tmp_path):
    single, placed, roomy = clients
    assert placed.status().bit_exact
    assert_same_bits(placed, single)
    for plan in PLANS:
        assert move(servers[2], tmp_path, plan) == 0
        assert_same_bits(roomy, single)


@pytest.mark.parametrize(("seed", "transport"), [(1, "grpc"), (2, "ipc")])
def test_a_move_and_then_a_sync_give_the_bits_of_one_rank(
    servers, clients, tmp_path, seed, transport
):
    single, _, roomy = clients
    with generating(roomy):
        assert move(servers[2], tmp_path, PLANS[seed - 1]) == 0
    model = tiny_model(FAMILY, seed, **SHAPE).cuda()
    single.sync_weights(model)
    roomy.sync_weights(model, transport=transport)
    assert_same_bits(roomy, single)


def test_memory_is_flat_on_every_rank_over_200_syncs(servers, clients):
    single, _, roomy = clients
    model = tiny_model(FAMILY, 3, **SHAPE).cuda()
    processes = psutil.Process(servers[2].process.pid), *descendants(servers[2])

    def sync(count):
        for index in range(count):
            options = {"staging": ["auto", "gpu", "host"][index % 3]}
            if index % 5 == 0:
                with pytest.raises(OSError):
                    roomy.sync_weights(failing_halfway(model), bucket_bytes=100_000, **options)
            else:
                roomy.sync_weights(model, **options)
        return [(gpu_mib(p.pid), p.memory_info().rss / 2**20, p.num_fds()) for p in processes]

    for before, after in zip(sync(15), sync(200), strict=True):
        assert all(late - early < 16 for early, late in zip(before, after, strict=True))
    single.sync_weights(model)
    assert_same_bits(roomy, single)


def test_sleep_and_wake_change_no_bit(clients):
    single, _, roomy = clients
    roomy.sleep()
    roomy.wake()
    assert_same_bits(roomy, single)


def test_the_kernel_is_timed_on_every_rank_between_steps(servers, clients, tmp_path):
    out = tmp_path / "profile.json"
    for server, ranks in zip(servers, (1, 2, 2), strict=True):
        assert cli(server, "profile", "--out", out, "--tokens", 8, "--seconds", 0.1) == 0
        profile = read_profile(out)
        assert len(profile.devices) == ranks
        assert all(load % profile.tile == 0 for load in profile.load)
    assert_same_bits(clients[2], clients[0])


def test_the_metrics_have_every_ranks_speed(servers):
    wait_until(lambda: ("rank_speed", "0", "0") in servers[2].metrics(), timeout=70)
    metrics = servers[2].metrics()
    assert metrics["rank_speed", "0", "0"] * metrics["rank_speed", "1", "0"] == pytest.approx(1)
    assert "Could not time" not in servers[2].log


def test_a_server_ends_in_order(servers):
    ranks = descendants(servers[1])
    servers[1].process.terminate()
    assert servers[1].process.wait(60) == 0, servers[1].log
    wait_until_gone(ranks)


def test_a_dead_rank_fails_calls(servers, clients):
    [rank] = [
        each for each in descendants(servers[2]) if "sampler.engine.follower" in each.cmdline()
    ]
    with generating(clients[2]) as future:
        rank.kill()
        with refused("INTERNAL", "rank 1 has died"):
            future.result(timeout=20)
    assert servers[2].process.wait(60) == 1
