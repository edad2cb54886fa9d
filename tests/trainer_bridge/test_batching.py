import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.processes import environment
from tests.trainer_bridge.rollouts import make_rollout
from trainer_bridge import collate

FIRST = make_rollout(
    2,
    2,
    prompt_ids=[5, 6],
    token_ids=[7, 8],
    logprobs=np.float32([-1, -2]),
    versions=np.array([3, 4]),
    routes=np.int16([10, 11, 511]).reshape(3, 1, 1),
    temperature=0.5,
    support_sizes=np.int32([9, 2]),
)
SECOND = make_rollout(
    1,
    1,
    prompt_ids=[1],
    token_ids=[2],
    logprobs=np.float32([-3]),
    versions=np.array([4]),
    routes=np.int16([[[0]]]),
    temperature=0.0,
)


def test_padding_goes_on_the_right_and_every_record_sits_under_its_token():
    batch = collate([FIRST, SECOND], pad_token_id=99)
    assert batch.input_ids.tolist() == [[5, 6, 7, 8], [1, 2, 99, 99]]
    assert batch.attention_mask.tolist() == [[1, 1, 1, 1], [1, 1, 0, 0]]
    assert batch.completion_mask.int().tolist() == [[0, 0, 1, 1], [0, 1, 0, 0]]
    assert batch.logprobs.tolist() == [[0, 0, -1, -2], [0, -3, 0, 0]]
    assert batch.versions.tolist() == [[-1, -1, 3, 4], [-1, 4, -1, -1]]
    assert batch.temperatures.tolist() == [[1, 1, 0.5, 0.5], [1, 1, 1, 1]]
    assert batch.support_sizes.tolist() == [[0, 0, 9, 2], [0, 0, 0, 0]]
    assert batch.routes[..., 0, 0].tolist() == [[10, 11, 511, -1], [0, -1, -1, -1]]
    assert torch.arange(512)[batch.routes].max() == 511


def test_left_padding_moves_positions_and_routes_with_the_tokens():
    batch = collate([FIRST, SECOND], layout="left")
    assert batch.input_ids[1].tolist() == [0, 0, 1, 2]
    assert batch.position_ids[1].tolist() == [0, 0, 0, 1]
    assert batch.rollout_index[1].tolist() == [-1, -1, 1, 1]
    assert batch.routes[1].flatten().tolist() == [-1, -1, 0, -1]


def test_packing_restarts_positions_in_one_row():
    batch = collate([FIRST, SECOND], layout="packed")
    assert batch.attention_mask is None
    assert batch.position_ids.tolist() == [[0, 1, 2, 3, 0, 1]]
    assert batch.rollout_index.tolist() == [[0, 0, 0, 0, 1, 1]]
    assert batch.logprobs.tolist() == [[0, 0, -1, -2, 0, -3]]
    assert batch.routes.flatten().tolist() == [10, 11, 511, -1, 0, -1]


def test_a_rollout_without_new_tokens_is_all_prompt():
    batch = collate([make_rollout(1, 0), make_rollout(3, 0)])
    assert not batch.completion_mask.any()
    assert (batch.routes[..., 0, 0] >= 0).sum(1).tolist() == [0, 2]


@pytest.mark.parametrize(
    ("rollouts", "message"),
    [
        ([], "at least one"),
        ([[FIRST]], "not groups"),
        ([FIRST, replace(SECOND, routes=None)], "only one of rollouts 0 and 1 has routes"),
        ([replace(FIRST, token_ids=[7])], "rollout 0 has 1 tokens but 2 logprobs"),
        ([replace(FIRST, prompt_ids=[5])], r"routes of shape \(3, 1, 1\), not \(2, 1, 1\)"),
    ],
)
def test_misaligned_records_are_refused(rollouts, message):
    with pytest.raises((ValueError, TypeError), match=message):
        collate(rollouts)


def test_importing_the_bridge_loads_no_heavy_library():
    names = "collate, load_rollouts, measure_mismatch, replay_routes, sync_every, token_logprobs"
    code = f"import sys; from trainer_bridge import {names}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], env=environment(), text=True)
    assert "trainer_bridge.replay" in loaded.split()
    assert not {"triton", "transformers", "datasets", "trl", "sampler"} & set(loaded.split())


@pytest.mark.filterwarnings("error")
def test_failed_rollouts_are_warned_of():
    rollouts = [make_rollout(2, 2), make_rollout(2, 1, finish_reason="abort")]
    collate(rollouts)
    with pytest.warns(UserWarning, match="1 of 3 rollouts failed.*Rollout 2: NaN logits"):
        collate([*rollouts, make_rollout(2, 0, finish_reason="error", error="NaN logits")])
