import numpy as np
import pytest

from sampler.api import GroupRequest, Job
from sampler.cache.kinds import ChunkCache, FullCache, WindowCache, group_layers
from tests.engines import random_tokens, start_engine
from tests.model.test_settings import check_against_transformers
from tests.tiny import save_tiny

FULL, WINDOW, CHUNK = FullCache(), WindowCache(128), ChunkCache(8192)


@pytest.mark.parametrize(
    ("kinds", "groups", "size"),
    [
        ([FULL] * 48, [FULL], 48),
        ([WINDOW, FULL] * 12, [WINDOW, FULL], 12),
        ([CHUNK, CHUNK, CHUNK, FULL] * 12, [CHUNK, CHUNK, CHUNK, FULL], 12),
        ([WINDOW, FULL] * 23 + [WINDOW], [WINDOW, FULL], 24),
    ],
)
def test_every_layer_gets_a_place_of_its_own_in_a_group_of_its_kind(kinds, groups, size):
    layout = group_layers(kinds)
    assert (list(layout.groups), layout.group_size) == (groups, size)
    assert [groups[group] for group, _ in layout.places] == kinds
    assert len(set(layout.places)) == len(kinds)
    assert max(index for _, index in layout.places) < size


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("gpt_oss", {}),
        ("gpt_oss", {"layer_types": ["sliding_attention"] * 2}),
        ("llama4_text", {"attention_chunk_size": 128}),
    ],
)
def test_freed_pages_are_never_read_again(tmp_path, family, overrides):
    """The pool starts full of NaN, and is so small that other layers soon take a freed page."""
    model = save_tiny(tmp_path, family, **overrides)
    with start_engine(tmp_path, kv_tokens=640, max_step_tokens=100) as engine:
        engine.call(lambda: engine.runner.kv_cache.memory.fill_(255))
        for lengths in [120, 250, 400], [250], [250]:
            check_against_transformers(engine, model, lengths)
        assert engine.status().cached_tokens > 0


def test_a_windowed_layer_holds_only_the_pages_that_it_sees(tmp_path):
    save_tiny(tmp_path, "gpt_oss")
    with start_engine(tmp_path) as engine:

        def tokens_in_use_after_the_prompt():
            request = GroupRequest(prompt=random_tokens(1000), seed=0, max_new_tokens=5)
            [scheduler] = engine.owners.schedulers
            scheduler.add(Job([request], lambda *_: None))
            step = scheduler.schedule()
            scheduler.record(step, engine.runner.launch(step.plan).result(), 0)
            return engine.status().kv_tokens_used

        # Sixteen pages in the full layer, and one in the other.
        assert engine.call(tokens_in_use_after_the_prompt) == np.mean([16, 1]) * 64
