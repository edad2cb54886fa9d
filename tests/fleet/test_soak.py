import pytest

from benchmarks.soak import soak


@pytest.mark.slow
def test_a_short_soak_loses_duplicates_and_corrupts_no_rollout():
    # It raises on the first fault, and goes on until the killed replica has rejoined.
    counts = soak(["--seconds", "3", "--kills", "1", "--pause", "5", "--seed", "1"]).counts
    assert counts["rollouts"] > 20 and counts["calls cancelled"]
    assert counts["syncs"] and counts["trainers killed"] and counts["replicas killed"] == 2
    assert counts["pauses"] == 1
