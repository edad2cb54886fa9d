import gzip
import json
import subprocess

import pytest

from benchmarks import recorded
from benchmarks.recordings import first_calls, read_groups
from tests.processes import ROOT, start_python
from trainer_bridge import load_rollouts

TINY = ROOT / "benchmarks" / "models" / "tiny"
GROUP = {
    "prompt": [1, 2, 3],
    "samples": [
        [{"given": [4], "new": [5, 6, 5]}, {"given": [7, 7], "new": [1, 2, 3, 4, 5, 6]}],
        [{"given": [4], "new": [5, 9]}],
        [{"given": [], "new": [8]}, {"given": [9], "new": [2, 2]}],
    ],
}


def write(path, *groups):
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, groups)).encode()))
    return path


def test_calls_keep_each_groups_text_under_a_shuffle_of_its_own(tmp_path):
    groups = read_groups(write(tmp_path / "two.jsonl.gz", GROUP, GROUP))
    pair, single, other_pair, _ = calls = first_calls(groups, stop_token=999, max_new_tokens=4)
    one, two, three, four = pair.prompt
    five, six, _ = pair.replies[0]
    assert pair.replies == [[five, six, 999], [five, 999]] and single.replies == [[999]]
    second, none = pair.next_turns
    seven = second.prompt[-1]
    assert second.prompt == [one, two, three, four, five, six, 999, seven, seven] and none is None
    assert second.replies == [[one, two, three, four]]
    assert len({one, two, three, four, five, six, seven}) == 7
    assert other_pair.prompt != pair.prompt
    seeds = [turn.seed for call in calls for turn in call.with_later_turns()]
    assert len(set(seeds)) == len(seeds) == 8


def test_a_rollout_file_gives_a_group_for_each_prompt():
    path = ROOT / "tests/trainer_bridge/fixtures/rollouts-v1.parquet"
    groups = read_groups(path)
    rollouts = [rollout for rollout in load_rollouts(path) if rollout.token_ids]
    assert sorted(turn for group in groups for [turn] in group) == sorted(
        (rollout.prompt_ids, rollout.token_ids) for rollout in rollouts
    )
    assert len(groups) == len({tuple(rollout.prompt_ids) for rollout in rollouts})


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_a_server_gives_back_every_recorded_turn(tmp_path, device):
    """The benchmark fails if any token differs from the recording."""
    arguments = TINY, write(tmp_path / "episodes.jsonl.gz", GROUP, GROUP), "--device", device
    with start_python(
        "-m", "benchmarks.recorded", *arguments, "--kv-tokens", 1024, stdout=subprocess.PIPE
    ) as process:
        result = json.loads(process.stdout.read())
    assert process.wait() == 0
    expected = {"workload": "episodes", "max_new_tokens": 8, "calls": 8, "tokens": 28}
    assert expected.items() <= result.items()


@pytest.mark.parametrize(
    ("group", "flags", "cause"),
    [
        ({"prompt": [1]}, [], "line 2 is not a recorded group: KeyError('samples')"),
        ({"prompt": [1], "samples": [[{"given": [], "new": []}]]}, [], "needs new tokens"),
        ({"prompt": [1], "samples": [[{"given": [], "new": ["a"]}]]}, [], "whole numbers"),
        (GROUP, ["--replicas=2"], "--replicas=2 is not supported"),
        (GROUP, ["--max-new-tokens", "0"], "at least 1"),
    ],
)
def test_what_cannot_be_replayed_is_refused(tmp_path, monkeypatch, capsys, group, flags, cause):
    path = write(tmp_path / "bad.jsonl.gz", GROUP, group)
    monkeypatch.setattr("sys.argv", ["recorded", str(TINY), str(path), *flags])
    with pytest.raises(SystemExit):
        recorded.main()
    assert cause in capsys.readouterr().err
