"""What is certain is converted. The rest is refused, with the key that settles it."""

import time
import tomllib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from log_samples import Read, append, everything, job_for, write

from covey.datasets import open_dataset
from covey.drafting.draft import draft_job
from covey.drafting.render import render
from covey.errors import InputError
from covey.job_file import parse_job

NOISE = np.random.default_rng(0).normal(size=4000).round(3).tolist()


def classes(path, **data):
    return open_dataset(path, job_for("classify", **data)).summary().classes


@pytest.fixture(params=["UTC", "Europe/Berlin"])
def machine_zone(request, monkeypatch):
    monkeypatch.setenv("TZ", request.param)
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


def test_the_job_and_never_the_machine_gives_the_zone_of_a_log(machine_zone, tmp_path):
    rows = (f"2025-01-05 {10 + n // 60}:{n % 60:02}:00,{NOISE[n]}" for n in range(120))
    write(tmp_path / "a/log.csv", "time,x", *rows)
    ranges = "2025-01-05T09:00Z,2025-01-05T09:59Z,early", "2025-01-05T10:00Z,2025-01-05T10:59Z,late"
    write(tmp_path / "a/labels.csv", "start,end,label", *ranges)

    for refused in (
        lambda: classes(tmp_path / "a", labels="labels.csv"),
        lambda: draft_job(tmp_path),
    ):
        with pytest.raises(InputError, match=r"Set data\.timezone"):
            refused()
    assert classes(tmp_path / "a", labels="labels.csv", timezone="UTC") == {"late": 29}
    in_berlin = classes(tmp_path / "a", labels="labels.csv", timezone="Europe/Berlin")
    assert in_berlin == {"early": 29, "late": 29}


def test_one_channel_is_in_one_unit_through_a_devices_logs(tmp_path):
    write(tmp_path / "1.csv", "temp (°C)", *[20] * 4)
    write(tmp_path / "2.csv", "temp (°F)", *[212] * 4)

    windows = everything(open_dataset(tmp_path, job_for(channels=["temp (°C)"])).train)

    np.testing.assert_allclose(windows[:, 0, 0], [20, 100], rtol=1e-6)


def test_a_date_that_may_start_with_its_year_needs_its_order(tmp_path):
    log = write(tmp_path / "log.csv", "time,x", *(f"25-01-05 10:00:0{n},1" for n in range(5)))

    with pytest.raises(InputError, match=r"data\.date_order"):
        Read(log)
    assert Read(log, date_order="ymd").times[0].startswith("2025-01-05")


def test_a_date_whose_order_shows_at_midnight_needs_no_setting(tmp_path):
    log = write(tmp_path / "log.csv", "time,x", "25-01-05 23:59:59,1", "25-01-06 00:00:00,2")

    assert [each[:10] for each in Read(log).times] == ["2025-01-05", "2025-01-06"]


def test_dots_in_a_semicolon_file_are_never_taken_for_decimals_on_a_guess(tmp_path):
    log = write(tmp_path / "log.csv", "n;rpm", "1;950", "2;1.250", "3;1.300")
    sure = write(tmp_path / "sure.csv", "volts;rpm", "3,3;950", "3,2;1.250", "3,1;1.300")

    with pytest.raises(InputError, match=r"data\.decimal"):
        Read(log).numbers("rpm")
    assert Read(log, decimal=",").numbers("rpm") == Read(sure).numbers("rpm") == [950, 1250, 1300]
    assert Read(log, decimal=".").numbers("rpm") == pytest.approx([950, 1.25, 1.3])


@pytest.mark.parametrize("labels", [(b"walk", b"sit"), (True, False)])
def test_parquet_gives_the_classes_that_csv_does(labels, tmp_path):
    column = [labels[n // 20] for n in range(40)]
    pq.write_table(pa.table({"x": NOISE[:40], "label": column}), tmp_path / "log.parquet")
    texts = [each.decode() if isinstance(each, bytes) else each for each in column]
    write(tmp_path / "log.csv", "x,label", *map("{},{}".format, NOISE, texts))

    found = classes(tmp_path / "log.parquet", target="label")

    assert found == classes(tmp_path / "log.csv", target="label") and len(found) == 2


def test_a_partitioned_parquet_folder_gives_its_labels(tmp_path):
    table = pa.table({"x": NOISE[:400], "label": ["walk"] * 200 + ["sit down"] * 200})
    for device in "ab":
        pq.write_to_dataset(table, tmp_path / device, partition_cols=["label"])

    assert classes(tmp_path / "a", target="label") == {"sit down": 99, "walk": 99}
    assert draft_job(tmp_path).job.model.task == "classify"


JUNK = {"long": "z" * (2 << 20), "deep": '{"a":' * 17 + "1" + "}" * 17}


@pytest.mark.parametrize(("form", "junk"), [("csv", "long"), ("jsonl", "long"), ("jsonl", "deep")])
def test_a_junk_line_is_skipped_and_counted(form, junk, tmp_path):
    line = {"csv": "{},{}\n", "jsonl": '{{"time": {}, "x": {}}}\n'}[form].format
    log = write(tmp_path / f"logs/log.{form}", *["time,x"] * (form == "csv"))
    append(log, "".join(line(n, NOISE[n]) for n in range(300)))
    dataset = open_dataset(log.parent, job_for(), tmp_path / "store")

    append(log, JUNK[junk] + "\n" + "".join(line(n, NOISE[n]) for n in range(300, 400)))
    dataset.refresh()

    assert sum(map(len, dataset.rows())) == 400
    assert [each.count for each in dataset.notices] == [1]


def test_a_log_that_starts_with_nuls_is_read(tmp_path):
    log = tmp_path / "log.csv"
    log.write_bytes(bytes(8192) + b"x\n" + "".join(f"{x}\n" for x in NOISE[:50]).encode())

    assert sum(map(len, open_dataset(log, job_for(), tmp_path / "store").rows())) == 50


def test_one_columns_error_code_may_be_anothers_reading(tmp_path):
    random = np.random.default_rng(0)
    wind = np.where(np.arange(2000) % 50 == 7, 999, random.integers(0, 360, 2000))
    wind[9::50] = -888
    rows = np.c_[wind, random.integers(997, 1002, 2000)]
    np.savetxt(tmp_path / "a.csv", rows, "%d", ",", header="wind,pressure", comments="")

    draft = draft_job(tmp_path)

    assert draft.job.data.missing == {"wind": (-888, 999)}
    assert parse_job(tomllib.loads(render(draft))) == draft.job
    values = np.concatenate([each["values"] for each in open_dataset(tmp_path, draft.job).rows()])
    assert len(values) == 2000 and values[:, 0].max() < 360 and 999 in values[:, 1]


def test_a_unit_that_is_not_known_is_not_taken_for_the_jobs(tmp_path):
    (tmp_path / "a.csv").write_text("time,p (ksi)\n" + "".join(f"{n},{n % 7}\n" for n in range(99)))
    data = {"channels": ["p"], "window": 4, "units": {"p": "mbar"}}

    with pytest.raises(InputError, match="is in ksi, which does not convert to mbar"):
        open_dataset(tmp_path, parse_job({"name": "p", "data": data, "model": {"task": "anomaly"}}))
