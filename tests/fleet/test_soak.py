from benchmarks.soak import soak


def test_a_short_soak_loses_duplicates_and_corrupts_no_rollout():
    # It raises on the first fault, and goes on until the killed replica has rejoined.
    counts = soak(["--seconds", "3", "--kills", "1", "--pause", "3", "--seed", "1"]).counts
    assert counts["rollouts"] > 50 and counts["calls cancelled"]
    assert counts["syncs"] and counts["trainers killed"] and counts["replicas killed"] == 1
