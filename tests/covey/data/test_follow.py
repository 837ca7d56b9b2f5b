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


def test_other_settings_go_on_from_the_same_row(tmp_path):
    log = write(tmp_path / "log.csv", "time,x", *ramp(0, 300))
    follower = FileFollower(tmp_path, job_for(stride=1).data)
    assert last_values(follower) == []
    append(log, "300,300\n301,301\n")

    follower = FileFollower(tmp_path, job_for(stride=1, window=3).data, follower.save())

    assert last_values(follower) == [300, 301]
    assert last_values(FileFollower(log, DATA, follower.save())) == []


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


def log_text(form, name, rows, header=True):
    """`x` equals the row's number."""
    times = {n: 1_700_000_000 + n if form == "dated" else n for n in rows}
    if form == "json":
        return "".join(f'{{"time": {time}, "{name}": {n}}}\n' for n, time in times.items())
    return f"time,{name}\n" * header + "".join(f"{time},{n}\n" for n, time in times.items())


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("form", "how"),
    [
        ("csv", "new file"),
        ("csv", "edited"),
        ("dated", "edited"),
        ("json", "new file"),
        ("json", "appended"),
    ],
)
def test_an_alias_resumes_a_renamed_column_with_each_window_once(tmp_path, form, how, restart):
    log, follower = tmp_path / "log-1", FileFollower(tmp_path, DATA)
    append(log, log_text(form, "x", range(300)))
    assert last_values(follower) == []
    append(log, log_text(form, "x", range(300, 400), header=False))
    seen = last_values(follower, 1)
    if how == "edited":
        log.write_text(log_text(form, "secret", range(440)))
    else:
        log = tmp_path / "log-2" if how == "new file" else log
        append(log, log_text(form, "secret", range(400, 440)))
    seen += last_values(follower, 2)
    append(log, log_text(form, "secret", range(440, 460), header=False))
    seen += last_values(follower, 3)

    stopped = str(follower.stopped(60))
    assert '"x" can' in stopped and "data.aliases" in stopped
    assert "secret" not in stopped and "log-" not in stopped
    follower = FileFollower(tmp_path, DATA, follower.save()) if restart else follower
    follower.use_aliases({"x": "secret"})
    seen += last_values(follower, 61)
    append(log, log_text(form, "secret", range(460, 470), header=False))
    seen += last_values(follower, 62)

    assert seen == [n for n in range(301, 470, 2) if n != 401 or how != "new file"]
    assert follower.stopped(999) is None and follower.notes == ()


def test_history_that_an_alias_makes_readable_is_still_history(tmp_path):
    log, follower = (
        write(tmp_path / "log.csv", "time,y", *ramp(0, 10)),
        FileFollower(tmp_path, DATA),
    )
    assert last_values(follower) == [] and follower.stopped(0)
    append(log, "10,10\n11,11\n")
    assert last_values(follower) == []

    follower.use_aliases({"x": "y"})

    assert last_values(follower) == [11]


def test_an_unreadable_log_stops_predictions_but_a_stray_file_does_not(tmp_path):
    write(tmp_path / "pump-1.csv", "time,x", *ramp(0, 9))
    follower = FileFollower(tmp_path, DATA)
    write(tmp_path / "other.csv", "a,b", "1,2")
    assert last_values(follower) == [] and follower.stopped(60) is None

    write(tmp_path / "pump-2.csv", "date,x", "03/04/2025 08:00,1")

    assert last_values(follower) == [] and "can't be read" in str(follower.stopped(60))


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("labels.csv", ["start,end,label", "0,3,walk"]),
        ("labels.csv", ["start,end,label,who", "2025-01-05 10:02,2025-01-05 10:40,walk,me"]),
        ("log.labels.jsonl", [f'{{"from": {n}, "state": "walk"}}' for n in range(20)]),
        ("events.csv", ["from,to,activity", "0,3,walk"]),
    ],
)
def test_a_file_of_labels_is_no_log_though_the_release_does_not_name_it(tmp_path, name, lines):
    log, follower = write(tmp_path / "log.csv", "time,x", *ramp(0, 9)), FileFollower(tmp_path, DATA)
    assert last_values(follower) == []

    write(tmp_path / name, *lines)

    assert last_values(follower, 30) == [] and follower.notes == () and follower.absent() == ()
    append(log, "9,9\n")
    assert last_values(follower, 31) == [9] and follower.stopped(99) is None
