import gzip
import os
import random
import sqlite3
import subprocess
import sys

import numpy as np
import pytest
from log_samples import append, everything, first_values, job_for, ramp, write

from covey.data import dataset as dataset_module
from covey.data import intake, open_dataset
from covey.errors import InputError
from covey.logs import reader

JOB = job_for("classify", target="label", window=50, stride=30, held_out=0.2)
HEADER = "time,x,label"


@pytest.fixture
def parsed(monkeypatch):
    """The size of each block of text that has been parsed."""
    sizes, parse = [], reader.parse_block
    monkeypatch.setattr(reader, "parse_block", lambda *a: sizes.append(len(a[0])) or parse(*a))
    return sizes


def assert_same(one, other):
    for a, b in ((one.train, other.train), (one.held_out, other.held_out)):
        assert a.classes == b.classes
        np.testing.assert_array_equal(everything(a), everything(b))
        np.testing.assert_array_equal(a.targets, b.targets)
    assert one.summary() == other.summary()


def test_rows_read_from_disk_are_those_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset_module, "_MEMORY_BYTES", 0)
    write(tmp_path / "logs/a.csv", HEADER, *ramp(0, 9000, "a"), *ramp(9000, 12000, "b"))
    write(tmp_path / "logs/b.csv", HEADER, *ramp(0, 5000, "b"))

    stored = open_dataset(tmp_path / "logs", JOB, tmp_path / "store")

    assert_same(stored, open_dataset(tmp_path / "logs", JOB))


def test_a_file_is_parsed_once_through_restart_growth_rotation_and_zipping(tmp_path, parsed):
    logs, store = tmp_path / "logs", tmp_path / "store"
    log = write(logs / "log.csv", HEADER, *ramp(0, 9000, "a"))
    open_dataset(logs, JOB, store).close()
    parsed.clear()

    dataset = open_dataset(logs, JOB, store)
    append(log, "9000,9000,a\n")
    log.rename(logs / "log.1")
    dataset.refresh()
    (logs / "log.2.gz").write_bytes(gzip.compress((logs / "log.1").read_bytes()))
    (logs / "log.1").unlink()
    dataset.refresh()

    assert parsed == [len("9000,9000,a\n")]
    assert_same(dataset, open_dataset(logs, JOB))


@pytest.mark.parametrize("seed", range(8))
def test_a_log_read_as_it_grows_is_the_log_read_whole(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(intake, "_SMALL_FILE", 3000)
    rng = random.Random(seed)
    times = np.cumsum(rng.choices([1, 2, 0, 40], [90, 4, 2, 1], k=900))
    lines = [
        f"{t},{n if rng.random() > 0.05 else ''},{'ab'[n // 200 % 2]}" for n, t in enumerate(times)
    ]
    content = "\n".join([HEADER, *lines])
    job = job_for("classify", target="label", window=8, period=[None, 3][seed % 2], held_out=0.2)
    log = write(tmp_path / "logs/log.csv")
    cuts = [400, *sorted(rng.sample(range(400, len(content)), 12)), len(content)]

    for start, end in zip([0, *cuts], cuts, strict=False):
        append(log, content[start:end])
        open_dataset(log, job, tmp_path / "store").close()

    assert_same(open_dataset(log, job, tmp_path / "store"), open_dataset(log, job))


def test_rows_outlive_their_file_but_an_edit_replaces_them(tmp_path):
    def lines(hour, value):
        return ["time,x", *(f"2025-01-05 {hour}:0{n},{value}" for n in range(4))]

    log = write(tmp_path / "logs/log.csv", *lines(10, 1))
    dataset = open_dataset(log.parent, job_for(), tmp_path / "store")

    for step, (hour, value, expected) in enumerate([(10, 2, [2]), (11, 3, [2, 3])]):
        os.utime(write(log, *lines(hour, value)), (step, step))
        assert dataset.refresh()
        assert first_values(dataset.train) == expected


def test_the_bound_keeps_rare_classes_and_recent_rows(tmp_path):
    rows = [*ramp(0, 300, "rare"), *ramp(300, 200_000, "usual")]
    write(tmp_path / "logs/log.csv", HEADER, *rows)
    job = job_for("classify", target="label", window=100, stride=100, store_mb=1)

    dataset = open_dataset(tmp_path / "logs", job, tmp_path / "store")

    windows = everything(dataset.train)[:, :, 0]
    assert dataset.summary().classes["rare"] == 3
    assert windows.max() > 199_900
    assert 450 < len(windows) < 590
    assert (np.diff(windows) == 1).all()
    assert not ((windows > 10_000) & (windows < 140_000)).any()
    dataset.close()
    assert sum(file.stat().st_size for file in (tmp_path / "store").iterdir()) < 1.5e6


KILLED = """
import os, sys
from pathlib import Path
from log_samples import job_for
from covey.data import intake, open_dataset, store
intake._COMMIT_BYTES, append, calls = 0, store.Store.append, []
def dying(*arguments):
    append(*arguments)
    calls.append(1)
    if len(calls) == 2:
        os._exit(9)
store.Store.append = dying
open_dataset(Path(sys.argv[1]), job_for("classify", target="label"), Path(sys.argv[2]))
"""


@pytest.mark.parametrize("read_before", [False, True])
def test_a_kill_in_mid_file_loses_and_repeats_nothing(tmp_path, read_before):
    log, store = write(tmp_path / "log.csv", HEADER, *ramp(0, 9000, "a")), tmp_path / "store"
    if read_before:
        open_dataset(log, JOB, store).close()
    append(log, "\n".join([*ramp(9000, 60_000, "b"), ""]))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}

    assert (
        subprocess.run([sys.executable, "-c", KILLED, log, store], env=environment).returncode == 9
    )

    assert_same(open_dataset(log, JOB, store), open_dataset(log, JOB))


def test_a_store_is_rebuilt_for_other_channels_or_after_damage(tmp_path):
    log, store = write(tmp_path / "log.csv", "time,x,y", *ramp(0, 4, 7)), tmp_path / "store"
    open_dataset(log, job_for(), store).close()

    for _ in range(2):
        dataset = open_dataset(log, job_for(channels=["y"]), store)
        assert first_values(dataset.train) == [7]
        dataset.close()
        (store / "rows.db").write_bytes(b"not a database" * 99)


def test_a_newer_store_is_left_alone(tmp_path):
    sqlite3.connect(tmp_path / "rows.db").execute("PRAGMA user_version = 99")

    with pytest.raises(InputError, match="newer Covey"):
        open_dataset(write(tmp_path / "log.csv", "time,x", *ramp(0, 4)), job_for(), tmp_path)
