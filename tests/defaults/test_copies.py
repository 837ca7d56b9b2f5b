"""The same readings count once, however they arrive. Readings that are only alike all count."""

import gzip
import json
import os
import shutil

import numpy as np
import pytest
from log_samples import everything, job_for, write

import covey
from covey import data
from covey.datasets import open_dataset

ROWS, DAY = 1200, 1_736_035_200
NOISE = np.random.default_rng(0).normal(size=(ROWS, 2)).round(4)
COARSE = np.random.default_rng(1).integers(2, size=(ROWS, 1)).repeat(2, 1)
CONSTANT = np.ones((ROWS, 2))
PERIODIC = np.tile(NOISE[:50], (ROWS // 50, 1))


def job(task="classify", **settings):
    keys = {"channels": ["x", "y"], "target": "state", "window": 16, "stride": 8} | settings
    return job_for(task, held_out=0.2, **keys)


def records(values, rows, clock="elapsed", day=0, **fixed):
    for at, n in enumerate(rows):
        times = {"elapsed": n / 10, "from zero": at / 10, "dated": DAY + 86400 * day + n / 10}
        time = {"time": times[clock]} if clock in times else {}
        x, y = values[n].tolist()
        yield time | {"x": x, "y": y, "state": "ab"[n // 300 % 2]} | fixed


def export(path, values=NOISE, rows=range(ROWS), clock="elapsed", order=1, **more):
    every = [dict([*each.items()][::order]) for each in records(values, rows, clock, **more)]
    if path.suffix == ".jsonl":
        return write(path, *map(json.dumps, every))
    return write(path, ",".join(every[0]), *(",".join(map(str, e.values())) for e in every))


def windows(dataset):
    return [
        (everything(part).tolist(), [part.classes[target] for target in part.targets])
        for part in (dataset.train, dataset.held_out)
    ]


def count(dataset):
    return sum(map(len, dataset.rows()))


def test_a_backup_does_not_get_noise_through_the_gate(tmp_path):
    for device in range(2):
        random = np.random.default_rng(device)
        logs = tmp_path / f"fleet/d{device}"
        for run in range(60):
            values = random.normal(size=(16, 2)).round(4)
            export(logs / f"run{run}.csv", values, range(16), state="ab"[run % 2])
        shutil.copytree(logs, logs / "backup")
    (tmp_path / "job.toml").write_text(
        'name = "noise"\n[data]\nchannels = ["x", "y"]\ntarget = "state"\nwindow = 16\n'
        'held_out = 0.3\n[model]\ntask = "classify"\narchitecture = "mlp"\n'
        "[train]\nrounds = 12\nmin_devices = 2\n"
        '[optimiser]\nrate = 0.02\n[release]\nrule = "always"\n'
    )

    report = covey.simulate(tmp_path / "job.toml", tmp_path / "fleet", out=tmp_path / "out")

    assert report.metrics["windows"] == 36 and report.metrics["accuracy"] < 0.75


@pytest.mark.parametrize("values", [NOISE, COARSE, CONSTANT, PERIODIC])
def test_an_exact_copy_counts_once_and_is_stored_once(tmp_path, values):
    log, store = export(tmp_path / "logs/log.csv", values), tmp_path / "store"
    expected = windows(open_dataset(log, job()))
    write(log.parent / "backup/log.csv").write_bytes(log.read_bytes())
    (log.parent / "export.gz").write_bytes(gzip.compress(log.read_bytes()))

    assert windows(open_dataset(log.parent, job(), store)) == expected
    kept = data.open_store(store)
    assert sum(len(kept.read(c)) for s in kept.sources() for c in kept.chunks(s)) == len(
        log.read_bytes()
    )
    for each in (log, log.parent / "export.gz", log.parent / "backup/log.csv"):
        each.unlink()
    assert windows(open_dataset(log.parent, job(missing=[-9]), store)) == expected


@pytest.mark.parametrize("clock", ["dated", "elapsed", "from zero", "none"])
@pytest.mark.parametrize(
    "spans",
    [
        [(0, 700), (333, ROWS)],
        [(695, ROWS), (0, 700)],
        [(401, 433), (0, ROWS)],
        [(start, start + 1151) for start in range(0, 50, 7)],
    ],
)
def test_exports_that_overlap_give_the_windows_of_the_whole(tmp_path, clock, spans):
    whole = export(tmp_path / "whole.csv", clock=clock)
    for at, span in enumerate(spans):
        name, order = [(f"{at}.csv", 1), (f"{at}.jsonl", -1)][at % 2]
        export(tmp_path / "logs" / name, rows=range(*span), clock=clock, order=order)

    assert windows(open_dataset(tmp_path / "logs", job())) == windows(open_dataset(whole, job()))


@pytest.mark.parametrize(
    ("values", "clock", "shared"),
    [(COARSE, "from zero", 200), (CONSTANT, "dated", 200), (NOISE, "dated", 1)],
)
def test_plain_readings_and_single_rows_that_overlap_count_once(tmp_path, values, clock, shared):
    export(tmp_path / "a.csv", values, range(700), clock)
    export(tmp_path / "b.csv", values, range(700 - shared, ROWS), clock)

    assert count(open_dataset(tmp_path, job())) == ROWS


@pytest.mark.parametrize("clock", ["dated", "from zero"])
def test_exports_that_are_resampled_from_different_starts_count_once(tmp_path, clock):
    export(tmp_path / "a.csv", rows=range(900), clock=clock)
    export(tmp_path / "b.csv", rows=range(202, ROWS), clock=clock)

    assert count(open_dataset(tmp_path, job(period=0.4))) == pytest.approx(ROWS / 4, abs=1)


def test_a_copy_counts_once_though_it_is_edited_rounded_or_appended_to_itself(tmp_path):
    edited = NOISE + (np.arange(ROWS) % 150 == 70)[:, None]
    for name, values, clock in (("edited", edited, "none"), ("rounded", NOISE.round(2), "dated")):
        export(tmp_path / name / "a.csv", clock=clock)
        export(tmp_path / name / "b.csv", values, range(50, ROWS), clock)
    for clock in ("none", "elapsed"):
        export(tmp_path / clock / "a.csv", rows=[*range(ROWS)] * 2, clock=clock)

    assert {count(open_dataset(logs, job())) for logs in tmp_path.iterdir()} == {ROWS}


@pytest.mark.parametrize("clock", ["dated", "none"])
def test_a_topic_and_a_log_of_the_same_readings_count_once(tmp_path, clock):
    log = export(tmp_path / "log.csv", clock="dated")
    heard = [*range(100, 500), *range(510, ROWS)]
    messages = zip(heard, records(NOISE, heard, clock), strict=True)
    data.open_store(tmp_path / "store").add_payloads(
        [data.Payload("pump", json.dumps(m).encode(), DAY + 7 + n / 10) for n, m in messages]
    )

    dataset = open_dataset(log, job(), tmp_path / "store")

    assert windows(dataset) == windows(open_dataset(log, job()))


@pytest.mark.parametrize("labelled", ["a.csv", "b.csv"])
def test_a_labelled_copy_lends_its_labels(tmp_path, labelled):
    for name in ("a.csv", "b.csv"):
        export(tmp_path / "logs" / name, **({} if name == labelled else {"state": ""}))

    dataset = open_dataset(tmp_path / "logs", job())

    assert windows(dataset) == windows(open_dataset(tmp_path / "logs" / labelled, job()))
    assert count(dataset) == ROWS


def test_corrected_labels_win_over_a_backup_and_its_folder_is_no_class(tmp_path):
    log = export(tmp_path / "walk/log.csv", state="right")
    os.utime(export(tmp_path / "backup/log.csv", state="wrong"), (2e9, 2e9))

    assert open_dataset(tmp_path, job()).train.classes == ("right",)
    by_folder = open_dataset(tmp_path, job(target=None, labels="folder"))
    assert by_folder.train.classes == (log.parent.name,)


def test_no_row_is_on_both_sides_where_exports_join(tmp_path):
    export(tmp_path / "a.csv", rows=range(700))
    export(tmp_path / "b.csv", rows=range(333, ROWS))

    dataset = open_dataset(tmp_path, job("forecast", target=None, stride=1))

    train, held = (
        set(map(tuple, everything(part).reshape(-1, 2).tolist()))
        for part in (dataset.train, dataset.held_out)
    )
    assert held and not train & held


AT_REST = np.r_[np.zeros((400, 2)), np.arange(200).reshape(100, 2)]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"values": CONSTANT}, {"values": CONSTANT, "rows": range(900)}),
        ({"values": CONSTANT, "state": "a"}, {"values": CONSTANT, "state": "b"}),
        ({"values": PERIODIC}, {"values": PERIODIC, "rows": range(17, 900), "clock": "from zero"}),
        ({"values": COARSE, "clock": "dated"}, {"values": COARSE[::-1], "clock": "dated"}),
        ({"clock": "dated"}, {"clock": "dated", "day": 1}),
        ({"clock": "dated"}, {"values": NOISE[::-1], "clock": "dated"}),
        ({"clock": "dated", "unit": 1}, {"clock": "dated", "unit": 2}),
        ({"values": np.r_[AT_REST, NOISE]}, {"values": np.r_[AT_REST, -NOISE]}),
    ],
)
def test_readings_that_are_only_alike_all_count(tmp_path, first, second):
    export(tmp_path / "a.csv", **first)
    export(tmp_path / "b.csv", **second)

    dataset = open_dataset(tmp_path, job(group="unit" if "unit" in first else None))

    assert count(dataset) == ROWS + len(second.get("rows", range(ROWS)))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"values": NOISE.round(3)}),
        ({"clock": "none"}, {"values": NOISE.round(2), "rows": range(900), "clock": "none"}),
        ({"clock": "dated"}, {"values": NOISE.round(3)}),
        ({"clock": "dated"}, {"clock": "dated", "day": 1 / 24}),
        ({"clock": "dated"}, {"values": NOISE.round(3), "clock": "dated", "day": -5.5 / 24}),
    ],
)
def test_an_export_with_fewer_digits_or_another_clock_counts_once(tmp_path, first, second):
    export(tmp_path / "a.csv", **first)
    export(tmp_path / "b.csv", **second)

    assert count(open_dataset(tmp_path, job())) == ROWS


def test_two_runs_of_one_script_both_count(tmp_path):
    for run in range(2):
        tremor = np.random.default_rng(run + 5).normal(0, 0.003, NOISE.shape)
        export(tmp_path / f"{run}.csv", (NOISE + tremor).round(3))

    assert count(open_dataset(tmp_path, job())) == 2 * ROWS


def test_a_zipped_log_counts_beside_a_new_one_of_its_name(tmp_path):
    log = export(tmp_path / "log.csv")
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(log.read_bytes()))
    assert count(open_dataset(tmp_path, job())) == ROWS
    export(log, -NOISE)

    assert count(open_dataset(tmp_path, job())) == 2 * ROWS


def test_an_export_of_followed_rows_gives_no_window_again(tmp_path):
    follower = data.FileFollower(tmp_path, job().data)

    def windows_now():
        return sum(len(batch.rows) for batch in follower.poll(0))

    windows_now()
    export(tmp_path / "log.csv", clock="dated")
    assert windows_now() == ROWS // 8 - 1
    export(tmp_path / "export.jsonl", rows=range(333, 900), clock="dated")
    assert windows_now() <= 1
    export(tmp_path / "other unit.csv", -NOISE, clock="dated")
    assert windows_now() == ROWS // 8 - 1


def test_a_rehearsal_says_when_it_has_trained_on_its_test_logs(tmp_path):
    for device, values in enumerate((NOISE, -NOISE)):
        export(tmp_path / f"fleet/{device}.csv", values)
    settings = {"train.rounds": 1, "model.architecture": "logistic"}
    table = {"name": "n", "data": {"channels": ["x", "y"], "target": "state", "window": 16}}

    def notes(test):
        given = {"test": test, "out": tmp_path / "out", "settings": settings, "processes": 1}
        job = table | {"model": {"task": "classify"}}
        return " ".join(covey.simulate(job, tmp_path / "fleet", **given).notes)

    assert "were trained on" in notes(export(tmp_path / "copy.jsonl", rows=range(99, ROWS)))
    fresh = export(tmp_path / "fresh.csv", NOISE[::-1])
    assert "were trained on" not in notes(fresh)
    fresh.write_bytes(gzip.compress(fresh.read_bytes())[:4000])
    with pytest.raises(covey.InputError, match="cut short"):
        notes(fresh)
