import gzip
import json
import os
import re
import sys
from itertools import count

import pytest

from benchmarks import recorded, workloads
from benchmarks.recordings import load, read_groups
from tests.processes import ROOT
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
    path, seeds = write(tmp_path / "two.jsonl.gz", GROUP, GROUP), count()
    recording, again = (load(path, 1000, 4, seeds) for _ in range(2))
    pair, single, _, _ = recording.calls
    one, two, three, four = pair.prompt
    [(_, [five, six, _]), ([seven, _], _)], _ = pair.episodes
    assert pair.episodes == [
        [([], [five, six, 999]), ([seven, seven], [one, two, three, four])],
        [([], [five, 999])],
    ]
    assert single.prompt == [one, two, three] and single.episodes[0][0] == ([], [999])
    assert len({one, two, three, four, five, six, seven}) == 7
    assert recording.longest == 13
    calls = recording.calls + again.calls
    assert len({call.seed for call in calls}) == len({tuple(call.prompt) for call in calls}) == 8


def test_the_episodes_workload_gives_each_episode_text_of_its_own():
    groups = workloads.groups("episodes", 1000, seed=0)
    turns = list(workloads.later_turns(groups))
    assert [len(group.prompt) for group in groups] == [2048] * 8
    assert [lengths for _, lengths in turns] == [[128] * 64] * 5
    assert len({tuple(text) for given, _ in turns for text in given if len(text) == 192}) == 320
    assert workloads.run("episodes").longest == 2048 + 6 * 128 + 5 * 192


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
def test_one_server_runs_files_and_named_workloads(tmp_path, monkeypatch, capsys, device):
    """The benchmark fails if any token differs from the recording."""
    path = write(tmp_path / "mine.jsonl.gz", GROUP, GROUP | {"prompt": list(range(200))})
    small = workloads.Workload(128, 2, [24, 32], turns=3, given_tokens=40)
    monkeypatch.setitem(workloads.WORKLOADS, "episodes", small)
    monkeypatch.setattr(workloads, "PROGRESS_SECONDS", 0.01)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    arguments = TINY, path, "episodes", path, "--device", device, "--kv-tokens", 4096
    monkeypatch.setattr("sys.argv", ["recorded", *map(str, arguments)])
    recorded.main()

    output = capsys.readouterr()
    first, named, second = map(json.loads, output.out.splitlines())
    expected = {"workload": "mine", "max_new_tokens": 8, "calls": 8, "tokens": 28, "preemptions": 0}
    assert expected.items() <= first.items() and expected.items() <= second.items()
    # The long prompt is computed again, so the second run found the prefix cache cold.
    assert first["computed_tokens"] > 200 and second["computed_tokens"] > 200
    assert named["tokens"] == 3 * 2 * (24 + 32) and named["steps"] >= 3 * 32
    assert named["cached_tokens"] >= 2 * 4 * 128
    assert re.search(r"episodes, \d+ s: \d+ tokens in \d+ steps, 4 running", output.err)


@pytest.mark.parametrize(
    ("group", "flags", "cause"),
    [
        ({"prompt": [1]}, [], "line 2 is not a recorded group: KeyError('samples')"),
        ({"prompt": [1], "samples": [[{"given": [], "new": []}]]}, [], "needs new tokens"),
        ({"prompt": [1], "samples": [[{"given": [], "new": ["a"]}]]}, [], "whole numbers"),
        (GROUP, ["--replicas=2"], "--replicas=2 is not supported"),
        (GROUP, ["--max-new-tokens", "0"], "at least 1"),
        (GROUP, ["--engine", "vllm", "--kv-tokens", "9"], "vLLM takes no flags"),
        (GROUP, ["grpo@2"], "cannot replay grpo@2: a workload is any of"),
    ],
)
def test_what_cannot_be_replayed_is_refused(tmp_path, monkeypatch, capsys, group, flags, cause):
    path = write(tmp_path / "bad.jsonl.gz", GROUP, group)
    monkeypatch.setattr("sys.argv", ["recorded", str(TINY), str(path), *flags])
    with pytest.raises(SystemExit):
        recorded.main()
    assert cause in capsys.readouterr().err
