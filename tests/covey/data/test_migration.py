"""Stores of format 1, as Covey wrote them, with the windows that it found in them.

Each has rows from a topic (x from 200), a log that has gone (from 0) and kept.csv (from 100).
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from log_samples import append, everything, first_values, job_for, write

from covey.data import Dataset, open_store
from covey.datasets import example_spec
from covey.faults import Code

STORED = Path(__file__).with_name("format-1")
EXPECTED = json.loads((STORED / "windows.json").read_text())


def device(tmp_path, task):
    logs = write(tmp_path / "logs/labels.csv", "file,start,end,label", "gone.csv,5,12,1").parent
    shutil.copy(STORED / "kept.csv", logs)
    return logs, shutil.copytree(STORED / task, tmp_path / "store")


def view(logs, store, task, **edits):
    job = job_for(task, **{"channels": ["x", "y"], **EXPECTED[task]["data"], **edits})
    dataset = Dataset(logs, example_spec(job), store)
    dataset.refresh()
    return dataset


def assert_as_before(dataset, task):
    train, expected = dataset.train, EXPECTED[task]
    assert first_values(train) == expected["firsts"]
    assert list(train.classes) == expected["classes"]
    assert np.nan_to_num(train.targets, nan=-1).ravel().tolist() == expected["targets"]
    assert dataset.times(train.starts).tolist() == expected["times"]


@pytest.mark.parametrize("task", EXPECTED)
def test_it_opens_with_the_same_windows_and_once(tmp_path, task):
    logs, store = device(tmp_path, task)

    for _ in range(2):
        dataset = view(logs, store, task)
        assert_as_before(dataset, task)
        dataset.close()
        assert not list(store.glob("rows.db*"))

    kinds = {source.name: source.kind for source in open_store(store).sources()}
    assert (kinds["gone.csv"], kinds["kept.csv"]) == ("rows", "log")
    assert len(kinds) == len(open_store(store).sources())


def test_it_opens_whole_without_its_logs(tmp_path):
    assert_as_before(view(None, device(tmp_path, "classify")[1], "classify"), "classify")


def test_its_rows_survive_job_edits(tmp_path):
    logs, store = device(tmp_path, "classify")
    assert everything(view(logs, store, "classify").train).min() < -999

    cleaned = view(logs, store, "classify", missing=[-999.9]).train
    assert first_values(cleaned) == EXPECTED["classify"]["firsts"]
    assert everything(cleaned).min() > -999
    renamed = view(logs, store, "classify", channels=["z"], aliases={"z": "x"}).train
    assert first_values(renamed) == EXPECTED["classify"]["firsts"]
    resampled = view(logs, store, "classify", period=0.5).train
    assert {value // 100 for value in first_values(resampled)} == {0, 1, 2}
    # Only the log that was still there has the columns that the old job did not read.
    assert min(first_values(view(logs, store, "classify", channels=["spare"]).train)) == 200

    assert_as_before(view(logs, store, "classify"), "classify")


def test_a_log_that_was_rotated_since_is_not_there_twice(tmp_path):
    logs, store = device(tmp_path, "classify")
    append((logs / "kept.csv").rename(logs / "kept.csv.1"), "\n")

    assert_as_before(view(logs, store, "classify"), "classify")


KILLED = """
import os, sys
from pathlib import Path
from covey.data import store
from covey.state import migrate_rows
steps = {"_write": store.ReadingStore, "remove_rows": migrate_rows}
step = getattr(steps[sys.argv[2]], sys.argv[2])
def dying(*arguments, **more):
    if sys.argv[3] == "after":
        step(*arguments, **more)
    os._exit(9)
setattr(steps[sys.argv[2]], sys.argv[2], dying)
store.open_store(Path(sys.argv[1]))
"""


@pytest.mark.parametrize("when", ["_write after", "remove_rows before", "remove_rows after"])
def test_a_kill_loses_and_repeats_nothing(tmp_path, when):
    logs, store = device(tmp_path, "classify")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}

    killed = subprocess.run([sys.executable, "-c", KILLED, store, *when.split()], env=environment)

    assert killed.returncode == 9
    assert_as_before(view(logs, store, "classify"), "classify")


@pytest.mark.parametrize(
    "damage",
    [
        lambda old: b"not a database" * 99,
        lambda old: b"",
        lambda old: old[:8192] + bytes(16384) + old[24576:],
        lambda old: old.replace(b"record TEXT", b"xxxxxx TEXT"),
    ],
    ids=["overwritten", "emptied", "zeros in the middle", "a column renamed"],
)
def test_a_damaged_one_is_set_aside_and_reported(tmp_path, damage):
    logs, store = device(tmp_path, "classify")
    (store / "rows.db").write_bytes(damage((store / "rows.db").read_bytes()))

    dataset = view(logs, store, "classify")

    assert "rows.db is damaged" in dataset.notes[0] and (store / "rows.db.damaged").exists()
    assert {value // 100 for value in first_values(dataset.train)} == {1}
    assert [each.code for each in dataset.losses] == [Code.STORE_DAMAGED]
