"""The promise: on a GPU, a rollout has the same bits however it was computed."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import pytest

from benchmarks.shapes import shortened
from sampler.api import GroupRequest, Sampling, ScoreRequest
from tests.drafts.oracle import Oracle
from tests.engines import all_routes, random_tokens, run, start_engine
from tests.gpu import free_cached_memory
from tests.servers import Shared
from tests.tiny import FAMILIES, tiny_config

pytestmark = pytest.mark.gpu

MODELS = Path(__file__).parent.parent / "benchmarks" / "models"
GPU = {"device": "cuda", "dtype": "bfloat16", "random_weights": True, "kv_tokens": 250_000}


def request(length, seed, **fields):
    defaults = {"n": 4, "max_new_tokens": 300, "routes": True}
    return GroupRequest(prompt=random_tokens(length, seed, 49_000), seed=seed, **defaults | fields)


# 4,800 new tokens, which cross page and segment edges, after prompts of every kind.
PROBES = [
    request(1, 0),
    request(250, 1, sampling=Sampling(temperature=0.7, top_p=0.9, top_k=500)),
    request(512, 2),
    request(1100, 3),
]


def empty_cache(engine):
    engine.suspend()
    engine.resume()


def assert_same_bits(actual, expected):
    assert len(actual) == len(expected)
    for one, other in zip(actual, expected, strict=True):
        assert one.finish_reason == other.finish_reason == "length"
        np.testing.assert_array_equal(one.token_ids, other.token_ids)
        np.testing.assert_array_equal(one.logprobs.view(np.int32), other.logprobs.view(np.int32))
        np.testing.assert_array_equal(all_routes(one), all_routes(other))


REAL_SHAPES = ["qwen3-30b-a3b", "granite-1b-a400m", "gpt-oss-20b", "qwen3.5-35b-a3b"]
REAL_SHAPES += ["glm-4.7-flash"]
PACKED = ["qwen3-30b-a3b+fp8", "qwen3-30b-a3b+bf12", "gpt-oss-20b+mxfp4"]
"""These start last: all real shapes at once leave other workers too little of the card."""
SMALL = {"vocab_size": 49_152, "hidden_size": 512, "max_position_embeddings": 10_000}
WIDER = {"mistral": {"sliding_window": 600}}
"""With a narrow window in every layer, the cache never fills, and nothing is preempted."""
OTHERS = [name for name in FAMILIES if name not in ("qwen3_moe", "granitemoe", "gpt_oss")]
# A worker for each model: its tests share an engine, compiled kernels and the expected rollouts.
CASES = [
    pytest.param(name, marks=pytest.mark.xdist_group(name))
    for name in REAL_SHAPES + OTHERS + PACKED
]


@pytest.fixture(scope="module", params=CASES)
def start(request, tmp_path_factory):
    """Starts an engine: on a real shape with a few layers, or on a small model of a family."""
    name, _, expert_dtype = request.param.partition("+")
    with ExitStack() as stack:
        if name in FAMILIES:
            folder = tmp_path_factory.mktemp("model")
            tiny_config(name, **SMALL, **WIDER.get(name, {})).save_pretrained(folder)
        else:
            folder = stack.enter_context(shortened(MODELS / name, 4 if "qwen3.5" in name else 3))
        yield partial(start_engine, folder, **GPU, expert_dtype=expert_dtype or "auto")


@pytest.fixture(scope="module")
def shared(start):
    with Shared(start) as shared:
        yield shared


@pytest.fixture
def engine(shared):
    return shared.get()


@pytest.fixture
def start_instead(shared, start):
    """Ends the shared engine first: the card cannot hold two engines for every model."""
    shared.close()
    free_cached_memory()
    return start


@pytest.fixture(scope="module")
def alone(shared):
    """Each sample by itself, from an empty cache."""
    engine, completions = shared.get(), []
    assert engine.status().bit_exact
    for probe in PROBES:
        for sample in range(probe.n):
            empty_cache(engine)
            completions += run(engine, replace(probe, n=1, first_sample=sample))
    assert not any(completion.cached_tokens for completion in completions)
    assert len({completion.token_ids.tobytes() for completion in completions}) == 16
    return completions


def test_alone_against_in_a_batch_of_256(engine, alone):
    empty_cache(engine)
    crowd = [request(37 * i + 5, 100 + i, n=8, max_new_tokens=100 + 9 * i) for i in range(30)]
    assert_same_bits(run(engine, *crowd[:15], *PROBES, *crowd[15:])[120:136], alone)


def test_cold_against_cached(engine, alone):
    run(engine, *(replace(probe, max_new_tokens=1) for probe in PROBES))
    cached = run(engine, *PROBES)
    assert cached[-1].cached_tokens == 1088
    assert_same_bits(cached, alone)


@pytest.mark.parametrize("forced", [False, True])
def test_decode_against_score(engine, alone, forced):
    untruncated = [(PROBES[index // 4], one) for index, one in enumerate(alone) if index // 4 != 1]
    requests = [
        ScoreRequest(
            tokens=probe.prompt + one.token_ids.tolist(),
            forced_routes=all_routes(one) if forced else None,
        )
        for probe, one in untruncated
    ]
    for score, (_, one) in zip(run(engine, *requests), untruncated, strict=True):
        np.testing.assert_array_equal(score.logprobs[-300:].view("i4"), one.logprobs.view("i4"))
        np.testing.assert_array_equal(score.routes, all_routes(one))


@pytest.mark.parametrize("size", [1, 3, 5, 17])
def test_padded_graphs_give_each_sample_its_own_result(engine, alone, size):
    assert_same_bits(run(engine, replace(PROBES[2], n=size))[:4], alone[8 : 8 + min(size, 4)])


def test_auto_drafts_a_repeated_call_from_its_first_run(engine, alone):
    run(engine, *PROBES)
    before = engine.status().accepted_tokens
    for _ in range(2):
        assert_same_bits(run(engine, *PROBES), alone)
    assert engine.status().accepted_tokens - before > 1000


def test_a_pool_full_of_nan_changes_nothing(engine, alone):
    engine.suspend()
    engine.call(lambda: engine.runner.kv_cache.memory.fill_(255))
    engine.resume()
    assert_same_bits(run(engine, *PROBES), alone)


def test_nothing_is_compiled_once_the_engine_is_ready(engine, monkeypatch):
    import triton

    compiled = SimpleQueue()
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.put(call["repr"])
    )
    for length, n in ((3, 1), (33, 7), (513, 2), (700, 130), (2049, 300), (9001, 512)):
        run(engine, request(length, 7, n=n, max_new_tokens=3, sampling=Sampling(top_k=n % 2)))
        run(engine, ScoreRequest(tokens=random_tokens(length)))
    assert compiled.empty(), compiled.get()


def test_chunked_against_whole(start_instead, alone):
    with start_instead(max_step_tokens=75, draft_tokens=0) as engine:
        assert_same_bits(run(engine, *PROBES), alone)


def crowds_a_small_pool(engine):
    """Qwen3.5's real states are so large that few rollouts start, and their KV then has room."""
    return engine.runner.kv_cache.state_tokens < 1000


def test_preempted_against_not(start_instead, alone):
    with start_instead(kv_tokens=2500, max_running=16) as engine:
        completions = run(engine, *PROBES)
        if crowds_a_small_pool(engine):
            assert engine.status().preemptions > 2 and engine.status().recomputed_tokens > 0
        assert_same_bits(completions, alone)


def test_drafts_on_against_off(start_instead, alone, monkeypatch):
    oracle = Oracle(PROBES, alone, "cuda")
    monkeypatch.setattr("sampler.worker.drafts.SuffixDrafter", lambda *_: oracle)
    with start_instead(draft_tokens=5, kv_tokens=2500, max_running=16) as engine:
        for accuracy, low, high in (1, 0.8, 0.84), (0, 0, 0), (0.6, 0.5, 0.65):
            oracle.set_accuracy(accuracy)
            before = engine.status()
            assert_same_bits(run(engine, *PROBES), alone)
            assert low <= (engine.status().accepted_tokens - before.accepted_tokens) / 4800 <= high
        assert engine.status().preemptions > 0 or not crowds_a_small_pool(engine)


def test_graphs_on_against_off(start_instead, alone):
    with start_instead(cuda_graphs=False) as engine:
        assert_same_bits(run(engine, *PROBES), alone)
