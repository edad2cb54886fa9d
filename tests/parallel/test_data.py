"""`--attention-parallel data` on three real CPU ranks, against one rank and transformers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir

import numpy as np
import pytest

from sampler.api import GroupRequest, Job
from sampler.placement.files import read_profile, read_trace
from tests.checks import (
    assert_all_follow,
    assert_drawn_by,
    assert_same_bits,
    assert_top_follows,
    refused,
)
from tests.engines import random_tokens, start_engine
from tests.parallel.cases import (
    KINDS_OF_ATTENTION,
    LOOPBACK,
    PROMPTS,
    cli,
    flat,
    generate,
    generating,
    live_plan,
    move,
    torchrun,
)
from tests.parallel.test_ranks import SLOW_RANK_0
from tests.processes import start_python
from tests.servers import (
    CLI,
    Shared,
    failed_start,
    free_port,
    patched,
    serve,
    wait_until,
    wait_until_gone,
)
from tests.tiny import save_tiny, tiny_model, with_rounded_experts
from trainer_bridge import SamplerClient

FAMILY = "qwen2_moe"
POOL = 2048
DATA = "--attention-parallel", "data", "--kv-tokens", POOL
THREE = *DATA, "--expert-parallel", 3, "--max-experts", 12
# Real timings of ranks that share cores are noise, so their shares are kept equal.
EQUAL_SHARES = """
import os
from sampler.scheduling.owners import Owners
from sampler.scheduling.scheduler import Scheduler
Owners.note_timing, release = lambda *_: None, Scheduler.release
Scheduler.release = lambda *args: (os.write(1, b"<moved>"), release(*args))[1]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("a")


@pytest.fixture(scope="module")
def a(folder):
    return save_tiny(folder, FAMILY)


@pytest.fixture(scope="module")
def shared(a, folder):
    flags = *THREE, "--draft-tokens", 2, "--max-step-tokens", 256
    with Shared(lambda: serve(folder, *flags, command=patched(EQUAL_SHARES))) as shared:
        yield shared


@pytest.fixture
def server(shared):
    return shared.get()


@pytest.fixture
def client(server, a):
    assert server.process.poll() is None, server.log
    with SamplerClient(server.address) as client:
        if client.status().weight_version:
            client.sync_weights(a, version=0)
        yield client


def assert_same_tokens(rollouts, expected):
    for rollout, other in zip(rollouts, expected, strict=True):
        assert rollout.token_ids == other.token_ids
        assert np.array_equal(rollout.routes, other.routes)
        np.testing.assert_allclose(rollout.logprobs, other.logprobs, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*KINDS_OF_ATTENTION, "gpt_oss"])
def test_three_ranks_under_torchrun_give_the_tokens_of_one(tmp_path, family):
    save_tiny(tmp_path, family)
    flags = *THREE, "--draft-tokens", 3, "--kv-tokens", 8192
    with (
        serve(tmp_path, "--kv-tokens", 16384) as single,
        serve(tmp_path, *flags, command=torchrun(3, "-m", "sampler.cli"), env=LOOPBACK) as ranks,
        SamplerClient(single.address) as one,
        SamplerClient(ranks.address) as three,
    ):

        def compare():
            for options in {"temperature": 0}, {"top_p": 0.9}:
                options["max_new_tokens"] = 20
                assert_same_tokens(generate(three, **options), generate(one, **options))
            alone = {"n": 3, "max_new_tokens": 8, "seed": 1, "routes": True}  # Two ranks are idle.
            assert_same_tokens(*(flat(c.generate(PROMPTS[2:], **alone)) for c in (three, one)))

        compare()
        plan = np.random.default_rng(0).integers(3, size=np.shape(live_plan(ranks, tmp_path)))
        plan[0] = np.maximum(plan[0], 1)  # Rank 0 has rows, but no expert of the first layer.
        assert move(ranks, tmp_path, plan.tolist()) == 0
        compare()
        assert three.status().accepted_tokens  # At the latest from the text of the first round.
        for client in one, three:
            client.sync_weights(tiny_model(family, seed=1))
        compare()


# A CPU has no CUDA graphs. These stand-ins run a step with the shapes that a graph would have.
PADDED = """
from functools import partial
from types import SimpleNamespace
from sampler.cli.main import main
from sampler.worker import runner
from tests.interpreter import speed_up_interpreter
allocate = runner.ModelRunner.allocate

def allocate_and_capture(self, tokens):
    allocate(self, tokens)
    self._graph_sizes = [(4, 4), (16, 16)]
    for shape in [runner.StepShape(n, n, cut, self._groups) for n in (4, 16) for cut in (0, 1)]:
        step = partial(self._compute, self.decoder, shape, self._send(None, shape))
        def replay(step=step, shape=shape):
            assert self.group.gather(shape) == self.group.gather(shape)[:1] * self.group.size
            step()
        self._graphs[shape] = SimpleNamespace(replay=replay)

runner.ModelRunner.allocate = allocate_and_capture
speed_up_interpreter()
raise SystemExit(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("family", KINDS_OF_ATTENTION)
def test_interpreted_kernels_give_the_bits_of_one_rank(interpreter, tmp_path, family):
    save_tiny(tmp_path, family, num_experts_per_tok=4)
    (script := tmp_path / "padded.py").write_text(PADDED)
    common = "--moe-backend", "triton", "--attention-backend", "triton", "--dtype", "float16"
    common += "--kv-tokens", 4096, "--max-running", 4, "--rank-timeout", 300
    flags = *DATA, "--expert-parallel", 2, "--draft-tokens", 1, *common
    with (
        serve(tmp_path, *common) as single,
        serve(tmp_path, *flags, command=torchrun(2, script), env=LOOPBACK) as ranks,
        SamplerClient(single.address) as one,
        SamplerClient(ranks.address) as two,
    ):
        # The first step is too large for a graph, and the last ones leave a rank idle.
        prompts = [random_tokens(19), random_tokens(2)]
        options = {"max_new_tokens": [2, 4], "top_p": 0.9, "seed": 0, "routes": True}
        assert_same_bits(*(flat(client.generate(prompts, **options)) for client in (two, one)))
        [score], [expected] = (
            client.score(prompts[:1]) for client in (two, one)
        )  # Large and lone.
        assert score.logprobs.tobytes() == expected.logprobs.tobytes()


def test_three_ranks_hold_three_times_the_kv(client, a):
    before = client.status()
    assert before.kv_tokens == 3 * POOL
    prompts = [random_tokens(1500, seed) for seed in range(3)]
    stream = client.stream(prompts, max_new_tokens=500, ignore_eos=True, routes=True)
    wait_until(lambda: client.status().generated_tokens > before.generated_tokens + 9)
    status = client.status()
    stream.abort()
    assert (status.running, status.preemptions) == (3, before.preemptions)
    assert status.kv_tokens_used > 4500
    assert_all_follow(list(stream), a)


def test_scores_forced_routes_and_top_logprobs_come_from_every_rank(client, a):
    rollouts = generate(client, top_logprobs=3)
    assert_all_follow(rollouts, a)
    for rollout, score in zip(rollouts, client.score(rollouts, top_logprobs=3), strict=True):
        assert_top_follows(rollout, a)
        np.testing.assert_allclose(score.top_logprobs, rollout.top_logprobs, atol=2e-4)

    rng = np.random.default_rng(0)
    routes = [rng.random((69, 2, 6)).argsort()[..., :2].astype(np.int16) for _ in range(3)]
    together = client.score([PROMPTS[2]] * 3, routes=routes)
    for forced, score in zip(routes, together, strict=True):
        [alone] = client.score([PROMPTS[2]], routes=[forced])
        assert np.array_equal(score.routes, forced)
        np.testing.assert_allclose(score.logprobs, alone.logprobs, atol=1e-4)


@pytest.mark.slow
def test_next_turns_return_to_the_rank_that_has_their_kv(client):
    prompts = [random_tokens(100, seed) for seed in range(3)]
    turns = flat(client.generate(prompts, n=4, max_new_tokens=4, ignore_eos=True, seed=0))[::-1]
    before = client.status()
    client.extend(turns, [[5, 6]] * 12, max_new_tokens=1)
    assert client.status().computed_tokens - before.computed_tokens == 12 * 3


@pytest.mark.slow
def test_groups_move_to_a_rank_that_has_run_dry_and_keep_their_tokens(server, client, folder):
    prompts, lengths = [random_tokens(5, seed) for seed in range(9)], [20, 1, 1] * 3
    options = {"n": 4, "seed": 2, "ignore_eos": True, "routes": True, "max_new_tokens": lengths}
    start = len(server.log)
    rollouts = flat(client.generate(prompts, **options))
    assert "<moved>" in server.log[start:]
    with serve(folder) as single, SamplerClient(single.address) as one:
        assert_same_tokens(rollouts, flat(one.generate(prompts, **options)))


@pytest.mark.slow
@pytest.mark.parametrize("staging", ["host", "kv_pool"])
def test_rollouts_run_on_through_a_move_and_a_sync(server, client, a, tmp_path, staging):
    b = tiny_model(FAMILY, seed=1)
    with generating(client) as future:
        assert move(server, tmp_path, [[1, 1, 2, 1, 1, 2], [2, 0, 0, 1, 0, 0]]) == 0
        client.sync_weights(b, mode="in_flight", staging=staging)
        steps = client.status().steps
        wait_until(lambda: client.status().steps > steps + 3)
    for rollout in future.result():
        assert rollout.finish_reason == "abort"
        for model, own in (a, rollout.versions == 0), (b, rollout.versions > 0):
            assert own.any()
            assert_drawn_by(rollout, model, own)


@pytest.mark.slow
def test_all_ranks_sleep_and_wake(client, a):
    client.sleep()
    client.wake()
    assert_all_follow(generate(client), a)


@pytest.mark.slow
def test_a_trace_counts_the_rows_of_all_ranks(server, client, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        tracing = pool.submit(cli, server, "trace", "--out", tmp_path / "t.npz", "--steps", 1)
        while not tracing.done():
            groups = client.generate([[3, 4], [5], [6, 7, 8]], max_new_tokens=1, routes=True)
    [counts] = read_trace(tmp_path / "t.npz").counts
    routes = np.concatenate([rollout.routes for rollout in flat(groups)])
    assert counts.tolist() == [
        np.bincount(routes[:, i].ravel(), minlength=6).tolist() for i in (0, 1)
    ]


@pytest.mark.slow
def test_a_dead_rank_fails_calls(server, shared, request):
    request.addfinalizer(shared.close)
    ranks = server.children()
    with SamplerClient(server.address) as client, generating(client) as future:
        ranks[-1].kill()
        with refused("INTERNAL", "rank 2 has died"):
            future.result(timeout=20)
    assert server.process.wait(60) == 1
    wait_until_gone(ranks)


@pytest.mark.slow
def test_a_rank_that_is_timed_as_slow_gets_fewer_sequences(a, folder, tmp_path):
    count = """
import os
from sampler.scheduling.scheduler import Scheduler
add = Scheduler.add
def counting(scheduler, job, indices):
    os.write(1, f"<{len(indices)} groups>".encode())
    add(scheduler, job, indices)
Scheduler.add = counting
"""
    flags = *DATA, "--expert-parallel", 2
    with (
        serve(folder, *flags, command=patched(SLOW_RANK_0 + count)) as server,
        SamplerClient(server.address) as client,
    ):
        rollouts = flat(client.generate([PROMPTS[1]] * 8, max_new_tokens=3, routes=True))
        assert_all_follow(rollouts, a)
        assert "<8 groups>" in server.log
        assert cli(server, "profile", "--out", tmp_path / "p", "--tokens", 8, "--seconds", 0.1) == 0
    rest = read_profile(tmp_path / "p").rest
    assert (rest.sequences, rest.context) == ((0, 8), 1024)
    assert rest.microseconds != rest.equal_microseconds


@pytest.mark.slow
def test_ranks_stop_in_order_with_a_step_in_flight(a, folder):
    with start_engine(folder, expert_parallel=2, attention_parallel="data") as engine:
        requests = [GroupRequest(prompt=prompt, seed=0, max_new_tokens=1900) for prompt in PROMPTS]
        engine.submit(Job(requests, lambda *_: None))
        wait_until(lambda: engine.status().steps > 3)
    assert not engine.crashed.done() and engine.executor.watchdog.failure is None


@pytest.mark.slow
def test_a_fleet_of_such_replicas_serves_packed_experts(tmp_path):
    model = save_tiny(tmp_path, "qwen3_moe")
    flags = *DATA, "--expert-parallel", 2, "--replicas", 2, "--expert-dtype", "fp8"
    with serve(tmp_path, *flags) as server, SamplerClient(server.address) as client:
        assert client.status().kv_tokens == 4 * POOL
        assert_all_follow(generate(client), with_rounded_experts(model, "fp8"))
        client.sync_weights(model := tiny_model("qwen3_moe", seed=1))
        assert_all_follow(generate(client), with_rounded_experts(model, "fp8"))


@pytest.mark.slow
def test_ranks_that_loaded_different_weights_do_not_start(tmp_path):
    for rank in "01":
        save_tiny(tmp_path / rank / "model", FAMILY, seed=int(rank))
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **LOOPBACK}
    flags = *DATA, "--expert-parallel", 2
    with chdir(tmp_path / "1"):
        follower = start_python(*CLI[1:], "serve", "model", *flags, env={**env, "RANK": "1"})
    with follower, chdir(tmp_path / "0"):
        try:
            lines = failed_start("model", "--device", "cpu", *flags, **env, RANK="0")
        finally:
            follower.kill()
    assert "the ranks have loaded different weights" in lines[-1]
