import pytest
from log_samples import append, first_values, job_for, ramp, write

from covey.data import Dataset, scan_windows
from covey.datasets import example_spec, open_dataset
from covey.errors import InputError


def labelled(windows):
    names = [windows.classes[target] for target in windows.targets]
    return list(zip(first_values(windows), names, strict=True))


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        ("folder", "{}/1.csv"),
        ("file", "{}_003.csv"),
        ("file", "2025-01-31_{}.csv"),
        ("file", "{}.3f2a.csv"),
        ("*_{label}_*.csv", "ann_{}_left.csv"),
        ("{label}/*/*", "{}/monday/1.csv"),
    ],
)
def test_labels_in_paths(tmp_path, rule, name):
    write(tmp_path / name.format("run"), "time,x", *ramp(0, 4))
    write(tmp_path / name.format("walk"), "time,x", *ramp(4, 8))

    train = open_dataset(tmp_path, job_for("classify", labels=rule)).train

    assert labelled(train) == [(0, "run"), (4, "walk")]


def test_a_side_file_labels_rows_that_were_stored_before_it_came(tmp_path):
    log = write(tmp_path / "logs/log.csv", "time,x", *ramp(0, 30))
    dataset = Dataset(
        log.parent, example_spec(job_for("classify", labels="labels.csv")), tmp_path / "store"
    )
    dataset.refresh()
    with pytest.raises(InputError, match="no labelled rows"):
        dataset.check()
    log.unlink()

    side = write(tmp_path / "logs/labels.csv", "Start;End;Label", "1;6;walk")
    assert dataset.refresh()
    assert labelled(dataset.train) == [(1, "walk"), (3, "walk")]

    append(side, "20;23,5;fall\n")
    assert dataset.refresh()
    assert labelled(dataset.train) == [(1, "walk"), (3, "walk"), (20, "fall")]
    assert not dataset.refresh()


def test_a_range_without_an_end_lasts_until_the_next(tmp_path):
    log = write(tmp_path / "log.csv", "time,x", *ramp(0, 8))
    write(tmp_path / "labels.jsonl", '{"from": 0, "state": "a"}', '{"from": 4, "state": "b"}')

    train = open_dataset(log, job_for("classify", labels="labels.*")).train

    assert labelled(train) == [(0, "a"), (4, "b")]


@pytest.mark.parametrize("by_column", [False, True])
def test_ranges_of_elapsed_time_belong_to_one_log(tmp_path, by_column):
    for run, label in (("one", "a"), ("two", "b")):
        write(tmp_path / f"{run}.csv", "time,x", *ramp(0, 4))
        if not by_column:
            write(tmp_path / f"{run}.labels.csv", "start,end,label", f"0,3,{label}")
    if by_column:
        write(tmp_path / "labels.csv", "file,start,end,label", "one.csv,0,3,a", "two,0,3,b")

    train = open_dataset(tmp_path, job_for("classify", labels="*labels.csv")).train

    assert labelled(train) == [(0, "a"), (0, "b")]


@pytest.mark.parametrize(
    ("lines", "message"),
    [(["a,b,c", "0,3,x"], "needs the columns"), (["start,end,label", "5,1,x"], "line 2")],
)
def test_a_bad_side_file_is_explained(tmp_path, lines, message):
    write(tmp_path / "log.csv", "time,x", *ramp(0, 8))
    write(tmp_path / "labels.csv", *lines)

    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path, job_for("classify", labels="labels.csv"))


def test_a_side_file_that_comes_before_the_job_names_it_is_never_a_log(tmp_path):
    logs, store, notes = tmp_path / "logs", tmp_path / "store", []
    write(logs / "log.csv", "time,x", *ramp(0, 8))
    dataset = open_dataset(logs, job_for(), store)

    write(logs / "labels.csv", "start,end,label", "0,3,walk")

    assert not dataset.refresh()
    assert dataset.notes == (
        "labels.csv: it holds labels, which are used only if data.labels names it",
    )
    assert len(list(scan_windows(logs, job_for().data, notes))) == 1 and notes == []
    named = open_dataset(logs, job_for("classify", labels="labels.csv"), store)
    assert labelled(named.train) == [(0, "walk")] and named.notes == ()
