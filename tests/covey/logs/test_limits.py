"""A small file can't cost much: what it unpacks to is capped, and work grows as its columns do."""

import gzip
import json
import sys

import numpy as np
import pytest
from log_samples import job_for, ramp, write

from covey.data import Dataset
from covey.datasets import example_spec
from covey.errors import InputError
from covey.job_file import reading_settings
from covey.logs import limits, reader
from covey.logs.survey import survey


def refreshed(logs, store):
    dataset = Dataset(logs, example_spec(job_for()), store)
    dataset.refresh()
    return dataset


@pytest.mark.parametrize("members", [1, 12])
def test_a_gzip_bomb_is_refused_and_never_stored_and_other_logs_are_read(tmp_path, members):
    logs = write(tmp_path / "logs" / "log.csv", "time,x", *ramp(0, 8)).parent
    filler = gzip.compress(b"\n" * ((12 << 20) // members)) * members
    (logs / "bomb.csv.gz").write_bytes(gzip.compress(b"time,x\n20,1\n") + filler)

    with pytest.raises(InputError, match="unpacks to more than 250 times its size"):
        survey(logs / "bomb.csv.gz", reading_settings())
    dataset = refreshed(logs, tmp_path / "store")

    assert len(dataset.train) == 3 and "bomb.csv.gz unpacks to more" in dataset.notes[0]
    assert dataset._logs.store.size < 10_000


def test_a_log_of_one_value_is_no_bomb_when_it_comes_back_from_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ANY_RATIO_BYTES", 1000)
    log = write(tmp_path / "logs" / "log.csv", "x", *["1"] * 300_000)
    windows = len(refreshed(log.parent, tmp_path / "store").train)
    log.unlink()
    for view in (tmp_path / "store" / "views").iterdir():
        view.unlink()

    assert len(refreshed(log.parent, tmp_path / "store").train) == windows == 149_999


def test_a_parquet_bomb_is_refused(tmp_path, monkeypatch):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr(limits, "ANY_RATIO_BYTES", 1000)
    pq.write_table(pa.table({"x": np.ones(1 << 20, np.int8)}), tmp_path / "log.parquet")

    with pytest.raises(InputError, match="unpacks to more"):
        survey(tmp_path / "log.parquet", reading_settings())


def wide(form, columns):
    values = np.random.default_rng(0).normal(size=(8, columns)).round(2)
    names = [f"{form}{columns}x{at:03}" + " (C)" * (form == "units") for at in range(columns)]
    if form == "json":
        return [json.dumps(dict(zip(names, row, strict=True))) for row in values.tolist()]
    cells = np.where(values > 0, "on", "off") if form == "text" else values.astype(str)
    return [",".join(["time", *names]), *(",".join([str(t), *x]) for t, x in enumerate(cells))]


@pytest.mark.parametrize("form", ["numbers", "units", "text", "json"])
def test_the_lines_of_python_that_a_survey_runs_grow_as_the_columns_do(tmp_path, form):
    def lines_run(columns):
        count, log = 0, write(tmp_path / f"{columns}.log", *wide(form, columns))

        def trace(*_):
            nonlocal count
            count += 1
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            assert len(survey(log, reading_settings()).columns) == columns
        finally:
            sys.settrace(before)
        return count

    _, few, more, most = map(lines_run, (10, 30, 60, 90))  # The first loads what the rest use.

    assert most - more < 1.02 * (more - few)


def test_a_column_has_the_same_statistics_in_frames_of_a_few_rows(tmp_path, monkeypatch):
    log = write(tmp_path / "log.csv", "time,x", *(f"{n},{n % 7 or -999}" for n in range(700)))
    monkeypatch.setattr(reader, "_FRAME_CELLS", 10)

    [column] = survey(log, reading_settings()).columns

    assert (column.values, column.max, column.error_codes) == (700, 6, {-999})
    assert column.mean == pytest.approx((21 - 999) / 7) and column.levels["3"] == 100
