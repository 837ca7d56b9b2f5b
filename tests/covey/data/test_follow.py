import gzip
import random

import pytest
from log_samples import append, job_for, ramp, write

from covey.data import FileFollower, follow

DATA = job_for().data


def last_values(follower, now=0):
    return [float(window[-1, 0]) for batch in follower.poll(now) for window in batch.windows]


def test_history_gives_no_window_but_starts_the_next(tmp_path):
    log = write(tmp_path / "log.csv", "time,x", *ramp(0, 9))
    follower = FileFollower(tmp_path, DATA)

    assert last_values(follower) == []
    append(log, "9,9")
    assert last_values(follower) == []
    append(log, "9\n")
    assert last_values(follower) == [99]
    log.touch()
    assert last_values(follower) == []


def test_a_long_history_is_passed_over(tmp_path):
    log = write(tmp_path / "log.csv", "time,x", *ramp(0, 80_000))
    follower = FileFollower(log, job_for(stride=1).data)

    assert last_values(follower) == []
    append(log, "80000,80000\n")
    assert last_values(follower) == [80_000]


@pytest.mark.parametrize("seed", range(12))
def test_each_window_comes_once_through_rotation_and_restarts(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(follow, "SAMPLE_ROWS", 6)
    rng, log = random.Random(seed), tmp_path / "log.csv"
    path = log if seed % 3 == 0 else tmp_path
    follower, seen, expected = FileFollower(path, DATA), [], []
    assert not list(follower.poll(0))
    for part in range(4):
        rows = range(100 * part, 100 * part + rng.randrange(8, 30))
        expected += rows[3::2]
        content = "\n".join(["time,x", *ramp(rows.start, rows.stop), ""])
        while content:
            size = rng.randrange(1, 40)
            append(log, content[:size])
            if content := content[size:]:
                seen += last_values(follower)
                follower = FileFollower(path, DATA, follower.save())
        rotated = log.rename(tmp_path / f"log.{part}")
        if path != log and rng.random() < 0.5:
            rotated.with_suffix(f".{part}.gz").write_bytes(gzip.compress(rotated.read_bytes()))
            seen += last_values(follower)
            rotated.unlink()
        if rng.random() < 0.5:
            seen += last_values(follower)

    assert sorted(seen + last_values(follower)) == expected


def test_a_file_emptied_in_place_starts_again(tmp_path):
    log = write(tmp_path / "log.csv", "time,x", *ramp(0, 9))
    follower = FileFollower(log, DATA)
    assert last_values(follower) == []

    write(log, "time,x", *ramp(20, 24))

    assert last_values(follower) == [23]


def test_a_channel_that_stops_is_absent_but_a_log_that_rests_blames_no_other(tmp_path):
    log = write(tmp_path / "log.csv", "time,x,y", *ramp(0, 9, 1))
    follower = FileFollower(log, job_for(channels=["x", "y"]).data)
    last_values(follower, now=0)
    assert follower.absent() == ()

    append(log, "\n".join([*ramp(9, 20, ""), ""]))
    last_values(follower, now=2)

    assert follower.absent() == ("y",)
    follower.poll(60)
    assert follower.absent() == ("y",)


def test_a_new_log_with_only_its_header_is_no_fault(tmp_path):
    follower = FileFollower(tmp_path, DATA)
    for text in ("", "time,x\n"):
        (tmp_path / "log.csv").write_text(text)
        assert not list(follower.poll(0)) and follower.notes == ()
