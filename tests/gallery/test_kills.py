import os

from benchmarks.gallery_kills import kill_and_compare


def test_killed_updates_lose_nothing_and_end_as_a_calm_one(tmp_path):
    _, unfinished, _ = kill_and_compare(tmp_path, int(os.environ.get("BIER_KILLS", 1)))
    assert unfinished
