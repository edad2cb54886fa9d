import errno
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sampler.placement import files
from sampler.placement.cost import cost
from sampler.placement.records import PlacementError, Plan, Rest, check_together
from tests.placement.cases import PLAN, PROFILE, TRACE, WHOLE_STEP, cases, seeded

READERS = {TRACE: files.read_trace, PROFILE: files.read_profile, PLAN: files.read_plan}
ONES = np.ones((1, 2, 4), int)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "scratch.npz"


def edited(original, place, value, path):
    """Writes a JSON fixture with the value at `place` replaced, or with ... removed."""
    node = document = json.loads(original.read_text())
    for key in place[:-1]:
        node = node[key]
    if value is ...:
        del node[place[-1]]
    else:
        node[place[-1]] = value
    path.write_text(json.dumps(document))
    return path


def places(node, prefix=()):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield (*prefix, key)
            yield from places(node[key], (*prefix, key))


def refusal(read, path):
    with pytest.raises(PlacementError) as caught:
        read(path)
    assert str(path) in str(caught.value)
    return str(caught.value)


def test_version_1_files_open():
    trace, profile, plan = (read(path) for path, read in READERS.items())
    assert trace.counts[0].tolist() == [[1, 16, 0, 17], [0, 34, 0, 0]]
    assert (profile.tile, profile.load) == (16, (0, 16, 32, 64))
    assert profile.devices[1].microseconds == (2, 15.5, 30, 66)
    assert plan.device_of_expert.tolist() == [[0, 0, 0, 1], [1, 0, 1, 0]]
    assert trace.model == profile.model == plan.model == "toy"
    assert profile.rest is None


def test_the_rest_of_a_step_opens_and_reads_back(scratch):
    files.write_profile(scratch, files.read_profile(WHOLE_STEP))
    rest = Rest(context=512, sequences=(20, 12), microseconds=31, equal_microseconds=51)
    assert files.read_profile(scratch).rest == rest


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("sequences", [32], "a count for each of the 2 devices"),
        ("sequences", [33, -1], "a count for each of the 2 devices"),
        ("context", ..., "rest has no 'context'"),
        ("microseconds", 0, "rest.microseconds must be above 0"),
        ("equal_microseconds", "5", "rest.equal_microseconds must be a number"),
    ],
)
def test_a_malformed_rest_is_refused_by_name(scratch, field, value, cause):
    assert cause in refusal(files.read_profile, edited(WHOLE_STEP, ["rest", field], value, scratch))


@seeded(25)
@given(case=cases)
def test_what_is_written_reads_back(scratch, case):
    trace, profile, plan = case
    files.write_trace(scratch, trace)
    assert np.array_equal(files.read_trace(scratch).counts, trace.counts)
    assert np.load(scratch)["version"] == 1
    files.write_profile(scratch, profile)
    read = files.read_profile(scratch)
    assert (read.tile, read.load, read.devices) == (profile.tile, profile.load, profile.devices)
    files.write_plan(scratch, plan)
    assert json.loads(scratch.read_text()) == {
        "version": 1,
        "num_devices": len(profile.devices),
        "device_of_expert": plan.device_of_expert.tolist(),
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plain_plan_with_further_fields_opens(scratch, encoding):
    scratch.write_text('{"note": "é",\r\n"device_of_expert": [[0, 1.0]]}', encoding=encoding)
    assert files.read_plan(scratch).device_of_expert.tolist() == [[0, 1]]


def test_narrow_counts_do_not_wrap_and_further_arrays_stay_unread(scratch):
    np.savez(scratch, counts=np.full((1, 2, 4), 250, np.uint8), note=np.array([{}], object))
    # Loads of 768 and 512, on lines that leave load 64 with slopes 38/64 and 1.
    expected = (40 + 704 * 38 / 64) + (66 + 448)
    trace = files.read_trace(scratch)
    assert cost(trace, files.read_profile(PROFILE), files.read_plan(PLAN)) == expected


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"count": ONES}, "has no 'counts'; it has ['count']"),
        ({"counts": ONES[0]}, "[steps, MoE layers, experts], not [2, 4]"),
        ({"counts": ONES[:0]}, "not [0, 2, 4]"),
        ({"counts": ONES / 2}, "integers, not float64"),
        ({"counts": ONES > 0}, "integers, not bool"),
        ({"counts": ONES * [1, 1, -1, 1]}, "negative at [0, 0, 2]"),
        ({"counts": ONES * 0}, "no token was routed"),
        ({"counts": ONES * 2**62}, "routes more than"),
        ({"counts": ONES.astype(object)}, "Object arrays cannot be loaded"),
        ({"renamed": ONES, "version": 2}, "has version 2"),
        ({"counts": ONES, "model": 7}, "model must be text"),
    ],
)
def test_a_malformed_trace_is_refused_by_name(scratch, arrays, cause):
    np.savez(scratch, **arrays)
    assert cause in refusal(files.read_trace, scratch)


@pytest.mark.parametrize(
    ("original", "place", "value", "cause"),
    [
        (PROFILE, ["version"], 2, "has version 2"),
        (PROFILE, ["tile"], 0, "tile must be at least 1"),
        (PROFILE, ["tile"], "16", "tile must be a number, not '16'"),
        (PROFILE, ["load", 0], 1, "load must start at 0"),
        (PROFILE, ["load", 2], 16, "rise strictly"),
        (PROFILE, ["devices"], [], "devices is empty"),
        (PROFILE, ["devices", 1, "max_experts"], ..., "devices[1] has no 'max_experts'"),
        (PROFILE, ["devices", 1, "max_experts"], -1, "devices[1].max_experts is negative"),
        (PROFILE, ["devices", 1, "microseconds", 3], ..., "has 3 points, but load has 4"),
        (PROFILE, ["devices", 0, "microseconds", 2], np.nan, "microseconds[2] must be finite"),
        (PROFILE, ["devices", 0, "microseconds", 2], 0, "positive under load"),
        (PROFILE, ["devices", 0, "microseconds", 0], -1, "must be 0 or more"),
        (PLAN, ["version"], 2, "has version 2"),
        (PLAN, ["device_of_expert"], [], "one list of device ids per MoE layer"),
        (PLAN, ["device_of_expert"], [0, 1], "device_of_expert[0] must be a list"),
        (PLAN, ["device_of_expert", 1, 3], ..., "device_of_expert[1] has 3 experts"),
        (PLAN, ["device_of_expert", 1, 3], 0.5, "[1][3] must be a whole number"),
        (PLAN, ["device_of_expert", 1, 3], True, "[1][3] must be a number"),
        (PLAN, ["device_of_expert", 1, 3], -1, "[1][3] is -1"),
        (PLAN, ["device_of_expert", 1, 3], 2, "[1][3] is 2, but there are 2 devices"),
    ],
)
def test_malformed_json_is_refused_by_name(scratch, original, place, value, cause):
    assert cause in refusal(READERS[original], edited(original, place, value, scratch))


def test_a_missing_empty_or_mistaken_file_is_refused_by_name(tmp_path):
    (tmp_path / "empty").touch()
    for own, read in READERS.items():
        assert "No such file" in refusal(read, tmp_path / "missing")
        assert "directory" in refusal(read, tmp_path)
        assert "cannot be read as" in refusal(read, tmp_path / "empty")
        for other in READERS.keys() - {own}:
            refusal(read, other)


def test_a_key_given_twice_is_refused(scratch):
    scratch.write_text('{"device_of_expert": [[0]], "device_of_expert": [[1]]}')
    assert "'device_of_expert' appears twice" in refusal(files.read_plan, scratch)


def priced_or_refused_by_name(original, path):
    """Whether it was priced."""
    try:
        loaded = [read(path if own == original else own) for own, read in READERS.items()]
        assert 0 < cost(*loaded) < np.inf
    except PlacementError as error:
        assert str(path) in str(error)
        return False
    return True


@seeded(200)
@given(
    target=st.sampled_from(
        [
            (path, place)
            for path in (PROFILE, PLAN)
            for place in places(json.loads(path.read_text()))
        ]
    ),
    value=st.sampled_from([..., None, True, "", "\ud800", [], [[]], {}, 10**400])
    | st.integers(-2, 70)
    | st.floats(),
)
def test_no_edited_field_causes_a_crash(scratch, target, value):
    original, place = target
    scratch.write_bytes(original.read_bytes())
    assert priced_or_refused_by_name(original, scratch)
    priced_or_refused_by_name(original, edited(original, place, value, scratch))


@pytest.mark.parametrize("original", READERS, ids=lambda path: path.name)
def test_no_damaged_byte_or_truncation_causes_a_crash(scratch, original):
    rng, content = np.random.default_rng(0), original.read_bytes()
    scratch.write_bytes(content)
    assert priced_or_refused_by_name(original, scratch)
    for at in rng.integers(len(content) - 1, size=100):
        scratch.write_bytes(content[:at] + rng.bytes(1) + content[at + 1 :])
        priced_or_refused_by_name(original, scratch)
        scratch.write_bytes(content[:at])
        refusal(READERS[original], scratch)


@pytest.mark.parametrize(
    ("original", "place", "value", "cause"),
    [
        (PROFILE, ["model"], "other", "another model: 'other', not 'toy'"),
        (PROFILE, ["devices", 0, "max_experts"], 0, "adds up to 3, but a layer has 4 experts"),
        (PLAN, ["model"], "other", "another model: 'other', not 'toy'"),
        (PLAN, ["device_of_expert", 1], ..., "another model: 1 MoE layers of 4 experts, not 2 of"),
        (PLAN, ["device_of_expert"], [[0, 1]] * 2, "2 MoE layers of 2 experts, not 2 of 4"),
        (PLAN, ["num_devices"], 3, "made for 3 devices, not 2"),
        (PLAN, ["device_of_expert", 1], [1] * 4, "layer 1 puts 4 experts on gpu1"),
    ],
)
def test_files_that_do_not_belong_together_are_refused(scratch, original, place, value, cause):
    def read_all(path):
        check_together(*(read(path if own == original else own) for own, read in READERS.items()))

    assert cause in refusal(read_all, edited(original, place, value, scratch))


def test_a_plan_is_checked_against_a_model():
    with pytest.raises(PlacementError, match=r"plan-v1\.json: made for another model: 2 MoE"):
        files.read_plan(PLAN).check(layers=2, experts=8, devices=2)
    with pytest.raises(PlacementError, match=r"plan-v1\.json: made for another model: 'toy'"):
        files.read_plan(PLAN).check(layers=2, experts=4, devices=2, model="other")
    with pytest.raises(PlacementError, match="is 2, but there are 2 devices"):
        Plan(device_of_expert=np.array([[0, 2]])).check(layers=1, experts=2, devices=2)


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_up(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    old = tmp_path / "plan.json"
    old.write_text("old")
    monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert "No space" in refusal(lambda path: files.write_plan(path, files.read_plan(PLAN)), old)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
