import os
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.trainer_bridge.rollouts import make_rollout
from trainer_bridge import load_rollout_dataset, load_rollouts, save_rollouts

FIXTURE = Path(__file__).parent / "fixtures" / "rollouts-v1.parquet"
ROLLOUTS = [
    make_rollout(3, 4, experts=512, text="é\n", seed=1, temperature=0.7, sample_index=3),
    make_rollout(1, 0, finish_reason="abort", requested_tokens=9),
    make_rollout(2, 2, routes=None, top_p=0.9, support_sizes=np.int32([5, 1])),
    make_rollout(2, 1, routes=np.int16([[[-1, -1]] * 2, [[511, 0]] * 2]), error="NaN logits"),
]
EPISODE = make_rollout(2, 4, versions=np.int64([0, -1, -1, 3]), turn_start=3)
WITH_TOP = [
    make_rollout(
        2,
        len(ids),
        top_token_ids=ids,
        top_logprobs=np.float32(np.where(ids < 0, -np.inf, -ids / 7)),
    )
    for ids in (np.int32([[5, 3], [4, -1]]), np.empty((0, 128), np.int32), np.int32([[9, 8, 7]]))
]


def assert_same(actual, expected):
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected, strict=True):
        for name, value in asdict(b).items():
            np.testing.assert_array_equal(getattr(a, name), value, err_msg=name, strict=True)


@pytest.mark.parametrize(
    "rollouts", [ROLLOUTS * 40, ROLLOUTS[1:2], ROLLOUTS[2:3], [], [*ROLLOUTS, EPISODE]], ids=len
)
def test_every_field_comes_back(tmp_path, rollouts):
    save_rollouts(tmp_path / "new" / "a.parquet", rollouts)
    assert_same(load_rollouts(tmp_path / "new" / "a.parquet"), rollouts)


def test_a_folder_loads_as_a_dataset_that_filters_back_into_rollouts(tmp_path):
    datasets = pytest.importorskip("datasets")
    save_rollouts(tmp_path / "0.parquet", ROLLOUTS[:2], columns={"reward": np.array([1.0, 0.0])})
    save_rollouts(tmp_path / "1.parquet", ROLLOUTS[2:3], columns={"reward": [1]})
    dataset = load_rollout_dataset(tmp_path)
    assert isinstance(dataset, datasets.Dataset)
    assert dataset[0]["routes"] == ROLLOUTS[0].routes.tolist()
    kept = dataset.filter(lambda row: row["reward"] > 0)
    assert_same(load_rollouts(kept), ROLLOUTS[::2])
    kept.to_parquet(tmp_path / "kept.parquet")
    assert_same(load_rollouts(tmp_path / "kept.parquet"), ROLLOUTS[::2])
    kept.to_pandas().to_parquet(tmp_path / "kept.parquet")
    assert_same(load_rollouts(tmp_path / "kept.parquet"), ROLLOUTS[::2])


def test_version_1_files_stay_readable():
    (rollout,) = load_rollouts(FIXTURE)
    assert (rollout.prompt_ids, rollout.token_ids, rollout.seed) == ([5], [7, 2], 2**64 - 1)
    assert (rollout.logprobs.tolist(), rollout.versions.tolist()) == ([-0.5, -2], [3, 4])
    assert rollout.routes.tolist() == [[[0, 511]], [[4, 1]]]


def test_version_2_files_stay_readable():
    episode, single = load_rollouts(FIXTURE.with_name("rollouts-v2.parquet"))
    assert (episode.token_ids, episode.turn_start, single.turn_start) == ([7, 8, 9, 2], 3, 0)
    assert episode.generated.tolist() == [True, False, False, True] and single.generated.all()
    assert episode.logprobs.tolist() == [-0.5, 0, 0, -2]
    assert episode.routes.ravel().tolist() == list(range(8))


def test_version_3_files_stay_readable():
    adapted, base = load_rollouts(FIXTURE.with_name("rollouts-v3.parquet"))
    assert (adapted.adapter, adapted.versions.tolist()) == ("maths/é", [6, -1, 7])
    assert (adapted.token_ids, adapted.turn_start, base.adapter) == ([7, 8, 2], 2, None)


def test_adapters_come_back_beside_a_users_column_of_their_name(tmp_path):
    pytest.importorskip("datasets")
    adapted = [make_rollout(2, 3, adapter="maths"), EPISODE, *WITH_TOP]
    save_rollouts(tmp_path / "0.parquet", adapted)
    save_rollouts(tmp_path / "1.parquet", [EPISODE], columns={"adapter": ["the user's"]})
    dataset = load_rollout_dataset(tmp_path)
    assert list(dataset["format_version"]) == [3] * 5 + [2]
    for source in tmp_path, dataset:
        assert_same(load_rollouts(source), [*adapted, EPISODE])


def test_only_episodes_are_saved_as_version_2_and_a_folder_may_mix_versions(tmp_path):
    pytest.importorskip("datasets")
    save_rollouts(tmp_path / "0.parquet", ROLLOUTS[:2], columns={"turn_start": [7, 7]})
    save_rollouts(tmp_path / "1.parquet", [EPISODE])
    dataset = load_rollout_dataset(tmp_path)
    assert list(dataset["format_version"]) == [1, 1, 2]
    for source in tmp_path, dataset:
        assert_same(load_rollouts(source), [*ROLLOUTS[:2], EPISODE])


def test_the_likeliest_tokens_come_back_beside_a_users_column_of_their_name(tmp_path):
    pytest.importorskip("datasets")
    save_rollouts(tmp_path / "0.parquet", [*WITH_TOP, EPISODE])
    save_rollouts(tmp_path / "1.parquet", ROLLOUTS[:1], columns={"num_top_logprobs": [1]})
    dataset, expected = load_rollout_dataset(tmp_path), [*WITH_TOP, EPISODE, ROLLOUTS[0]]
    assert dataset[0]["top_token_ids"] == [[5, 3], [4, -1]]
    assert_same(load_rollouts(tmp_path), expected)
    dataset.to_pandas().to_parquet(tmp_path / "1.parquet")
    assert_same(load_rollouts(tmp_path / "1.parquet"), expected)


def test_newer_foreign_and_cut_files_are_refused_by_name(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"format_version": [4]}), path)
    with pytest.raises(ValueError, match=r"a\.parquet has rollout format 4"):
        load_rollouts(path)
    pq.write_table(pq.read_table(FIXTURE).drop_columns("logprobs"), path)
    with pytest.raises(ValueError, match="lacks logprobs"):
        load_rollouts(path)
    path.write_bytes(FIXTURE.read_bytes()[:-20])
    with pytest.raises(ValueError, match="not a whole Parquet file"):
        load_rollouts(path)


def flipped(path, step):
    """Flips one bit of the file at a time: in every `step`th byte, and in each of the last 8."""
    data = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for offset in [*range(0, len(data), step), *range(len(data) - 8, len(data))]:
            os.pwrite(file.fileno(), bytes([data[offset] ^ 1 << offset % 8]), offset)
            yield
            os.pwrite(file.fileno(), data[offset : offset + 1], offset)


def test_a_flipped_bit_anywhere_is_refused_by_name(tmp_path):
    save_rollouts(path := tmp_path / "a.parquet", ROLLOUTS, columns={"reward": [0, 1, 2, 3]})
    for _ in flipped(path, 3):
        with pytest.raises(ValueError, match=r"a\.parquet"):
            load_rollouts(tmp_path)


def test_errors_in_a_file_without_checksums_name_it_too(tmp_path):
    (path := tmp_path / "a.parquet").write_bytes(FIXTURE.read_bytes())
    errors = []
    for _ in flipped(path, 29):
        try:
            load_rollouts(path)
        except ValueError as error:
            errors.append(str(error))
    assert errors and all("a.parquet" in error for error in errors)


def test_other_tools_can_verify_the_pages_and_rewrite_a_file(tmp_path):
    save_rollouts(path := tmp_path / "a.parquet", ROLLOUTS[:2])
    pq.write_table(pq.read_table(path, page_checksum_verification=True)[:1], path)
    assert_same(load_rollouts(path), ROLLOUTS[:1])


@pytest.mark.parametrize("columns", [{"reward": [1]}, {"text": ["a"] * 4}, {"empty": [{}] * 4}])
def test_a_failed_save_leaves_the_old_file(tmp_path, columns):
    save_rollouts(tmp_path / "a.parquet", ROLLOUTS[:1])
    with pytest.raises((ValueError, pa.ArrowException), match=next(iter(columns))):
        save_rollouts(tmp_path / "a.parquet", ROLLOUTS, columns=columns)
    assert [path.name for path in tmp_path.iterdir()] == ["a.parquet"]
    assert_same(load_rollouts(tmp_path), ROLLOUTS[:1])
