import gzip
import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys

import numpy as np
import pytest
from log_samples import append, everything, first_values, job_for, ramp, write

from covey.data import Dataset, Payload, intake, open_store
from covey.data import dataset as dataset_module
from covey.datasets import example_spec, open_dataset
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


def rebuilt(job, store):
    """From the store alone: with no file and no cache."""
    shutil.rmtree(store / "views")
    dataset = Dataset(None, example_spec(job), store)
    dataset.refresh()
    return dataset


def stored_bytes(folder):
    store = open_store(folder)
    return [b"".join(map(store.read, store.chunks(source))) for source in store.sources()]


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
    assert stored_bytes(store) == [gzip.decompress((logs / "log.2.gz").read_bytes())]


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
    assert stored_bytes(tmp_path / "store") == [content.encode()]


def test_rows_outlive_their_file_but_an_edit_replaces_them(tmp_path):
    def lines(hour, value):
        return ["time,x", *(f"2025-01-05 {hour}:0{n},{value}" for n in range(4))]

    log = write(tmp_path / "logs/log.csv", *lines(10, 1))
    dataset = open_dataset(log.parent, job_for(), tmp_path / "store")

    for step, (hour, value, expected) in enumerate([(10, 2, [2]), (11, 3, [2, 3])]):
        os.utime(write(log, *lines(hour, value)), (step, step))
        assert dataset.refresh()
        assert first_values(dataset.train) == expected
    assert first_values(rebuilt(job_for(), tmp_path / "store").train) == [2, 3]
    assert len(stored_bytes(tmp_path / "store")) == 3


def test_the_bound_keeps_rare_classes_and_recent_rows(tmp_path):
    rows = [*ramp(0, 300, "rare"), *ramp(300, 200_000, "usual")]
    write(tmp_path / "logs/log.csv", HEADER, *rows)
    job = job_for("classify", target="label", window=100, stride=100, store_mb=1)

    dataset = open_dataset(tmp_path / "logs", job, tmp_path / "store")

    windows = everything(dataset.train)[:, :, 0]
    assert dataset.summary().classes["rare"] == 3
    assert windows.max() > 199_900
    assert 400 < len(windows) < 480
    assert (np.diff(windows) == 1).all()
    assert not ((windows > 10_000) & (windows < 140_000)).any()
    dataset.close()
    for files in ("readings.db*", "views/*"):
        assert 0 < sum(file.stat().st_size for file in (tmp_path / "store").glob(files)) < 1.5e6


KILLED = """
import os, sys
from pathlib import Path
from log_samples import job_for
from covey.data import cache, intake, store
from covey.datasets import open_dataset
steps = {"cache": (cache.RowCache, "append"), "store": (store.ReadingStore, "write")}
owner, name = steps[sys.argv[3]]
intake._COMMIT_BYTES, append, calls = 0, getattr(owner, name), []
def dying(*arguments):
    append(*arguments)
    calls.append(1)
    if len(calls) == 2:
        os._exit(9)
setattr(owner, name, dying)
open_dataset(Path(sys.argv[1]), job_for("classify", target="label"), Path(sys.argv[2]))
"""


@pytest.mark.parametrize("step", ["cache", "store"])
@pytest.mark.parametrize("read_before", [False, True])
def test_a_kill_in_mid_file_loses_and_repeats_nothing(tmp_path, read_before, step):
    log, store = write(tmp_path / "log.csv", HEADER, *ramp(0, 9000, "a")), tmp_path / "store"
    if read_before:
        open_dataset(log, JOB, store).close()
    append(log, "\n".join([*ramp(9000, 60_000, "b"), ""]))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}

    killed = subprocess.run([sys.executable, "-c", KILLED, log, store, step], env=environment)

    assert killed.returncode == 9
    assert_same(open_dataset(log, JOB, store), open_dataset(log, JOB))
    assert_same(rebuilt(JOB, store), open_dataset(log, JOB))


def test_a_store_is_rebuilt_for_other_channels_or_after_damage(tmp_path):
    log, store = write(tmp_path / "log.csv", "time,x,y", *ramp(0, 4, 7)), tmp_path / "store"
    open_dataset(log, job_for(), store).close()

    for _ in range(2):
        dataset = open_dataset(log, job_for(channels=["y"]), store)
        assert first_values(dataset.train) == [7]
        dataset.close()
        for file in store.rglob("*.db"):
            file.write_bytes(b"not a database" * 99)
    assert "was damaged" in dataset.notes[0] and (store / "damaged-readings.db").exists()


def test_a_newer_store_is_left_alone(tmp_path):
    sqlite3.connect(tmp_path / "readings.db").execute("PRAGMA user_version = 99")

    with pytest.raises(InputError, match="newer Covey"):
        open_dataset(write(tmp_path / "log.csv", "time,x", *ramp(0, 4)), job_for(), tmp_path)


def payloads(rows, **more):
    records = ({"time": n, "x": n, "y": -999 if n == 5 else -n, **more} for n in rows)
    return [Payload("plant/pump", json.dumps(record).encode(), 1.7e9) for record in records]


def view(store, path=None, task="anomaly", **data):
    dataset = Dataset(path, example_spec(job_for(task, **data)), store)
    dataset.refresh()
    return dataset


@pytest.mark.parametrize("source", ["topic", "deleted log"])
def test_no_job_edit_loses_a_reading(tmp_path, source):
    store, logs = tmp_path / "store", tmp_path / "logs"
    logs.mkdir()
    if source == "topic":
        open_store(store).add_payloads(payloads(range(12), state="idle"))
    else:
        rows = (f"{n},{n},{-999 if n == 5 else -n},idle" for n in range(12))
        write(logs / "log.csv", "time,x,y,state", *rows)
        view(store, logs).close()
        (logs / "log.csv").unlink()

    for path in (None, logs, None):
        assert first_values(view(store, path).train) == [0, 2, 4, 6, 8]
        assert len(view(store, path, channels=["absent"]).train) == 0
        assert everything(view(store, path, channels=["y"]).train).min() == -999
        assert everything(view(store, path, channels=["y"], missing=[-999]).train).min() > -12
        assert first_values(view(store, path, period=2).train)[0] == 0.5
        assert len(view(store, path, channels=["z"], aliases={"z": "x"}).train) == 5
        assert view(store, path, "classify", target="state").train.classes == ("idle",)


def test_a_new_key_in_the_jobs_data_section_loses_nothing(tmp_path, monkeypatch):
    open_store(tmp_path).add_payloads(payloads(range(12)))
    view(tmp_path).close()

    monkeypatch.setattr(dataset_module, "_settings", lambda data, spec: "with another key")

    assert first_values(view(tmp_path).train) == [0, 2, 4, 6, 8]


def table(header, row):
    return "\n".join(
        [*filter(None, [header]), *(row.format(n=n) for n in range(1, 9)), ""]
    ).encode()


@pytest.mark.parametrize(
    ("content", "before", "after"),
    [
        (table("time;x", "{n};{n},500"), {"decimal": "."}, {"decimal": ","}),
        (table("date,x", "03/04/2025 08:0{n},{n}"), {}, {"date_order": "dmy"}),
        (table("date,x", "03/04/2025 08:0{n},{n}"), {"date_order": "mdy"}, {"date_order": "dmy"}),
        (table("time,x", "{n},{n}"), {"time_unit": "s"}, {"time_unit": "min"}),
        (table("date,x", "2025-01-05 08:0{n},{n}"), {}, {"timezone": "Asia/Tokyo"}),
        (table("a,b,x", "{n},{n}00,{n}"), {"time": "a"}, {"time": "b"}),
        (table("", "{n}.5,{n}00.5"), {"columns": ["x", "y"]}, {"columns": ["y", "x"]}),
        (
            table("time,温度", "{n},{n}").decode().encode("gbk"),
            {"channels": ["温度"], "encoding": "cp1251"},
            {"channels": ["温度"], "encoding": "gbk"},
        ),
    ],
)
def test_a_log_that_has_gone_is_parsed_again_as_the_job_now_says(tmp_path, content, before, after):
    log, store = write(tmp_path / "logs/log.csv"), tmp_path / "store"
    log.write_bytes(content)
    expected = np.concatenate(list(view(None, log.parent, **after).rows()))
    first = list(view(store, log.parent, **before).rows())
    log.unlink()

    rows = np.concatenate(list(view(store, log.parent, **after).rows()))

    assert len(rows) == 8 and rows.tobytes() == expected.tobytes()
    assert not first or first[0].tobytes() != rows.tobytes()


@pytest.mark.parametrize("form", ["utf-16", "json array", "parquet", "gzip"])
def test_each_format_comes_back_from_the_store(tmp_path, form):
    log, records = write(tmp_path / "logs/log"), [{"time": n, "x": n} for n in range(30_000)]
    text = "\n".join(["time,x", *ramp(0, 30_000), ""])
    if form == "parquet":
        parquet = pytest.importorskip("pyarrow.parquet")
        parquet.write_table(pytest.importorskip("pyarrow").Table.from_pylist(records), log)
    else:
        contents = {
            "json array": json.dumps(records).encode(),
            "gzip": gzip.compress(text.encode()),
        }
        log.write_bytes(contents.get(form) or text.encode(form))
    view(tmp_path / "store", log).close()

    assert_same(rebuilt(job_for(), tmp_path / "store"), open_dataset(log, job_for()))


def test_two_views_take_turns_without_reading_again(tmp_path, parsed, monkeypatch):
    monkeypatch.setattr(dataset_module, "_MEMORY_BYTES", 0)
    log, store = write(tmp_path / "logs/log.csv", HEADER, *ramp(0, 9000, "a")), tmp_path / "store"
    settings = [{}, {"period": 2}, {"window": 8}]
    views = [view(store, log, **each) for each in settings]
    parsed.clear()

    for start in (9000, 9010):
        append(log, "\n".join([*ramp(start, start + 10, "a"), ""]))
        assert all(each.refresh() for each in views)

    assert parsed == [len("9000,9000,a\n") * 10] * 6
    views.pop().close()
    for each, data in zip(views, settings, strict=False):
        assert_same(each, open_dataset(log, job_for(**data)))


def test_caches_of_past_jobs_are_removed(tmp_path):
    log = write(tmp_path / "log.csv", "time,x", *ramp(0, 9))
    kept = view(tmp_path / "store", log)
    for gap in range(2, 8):
        view(tmp_path / "store", log, gap=gap).close()

    assert len(list((tmp_path / "store/views").glob("*.db"))) == 3
    assert not kept.refresh() and len(kept.train) == 3


@pytest.mark.parametrize("change", ["touched", "reserved space", "json array", "other folder"])
def test_a_file_that_is_saved_again_is_kept_once(tmp_path, change):
    def save(log, rows):
        text = "\n".join(["time,x", *ramp(0, rows), ""])
        if change == "json array":
            text = json.dumps([{"time": n, "x": n} for n in range(rows)])
        write(log).write_text(text.ljust(4096, "\0") if change == "reserved space" else text)
        os.utime(log, (rows + len(str(log)),) * 2)
        return view(tmp_path / "store", log.parent)

    save(tmp_path / "a/log", 8).close()
    again = tmp_path / ("other/log" if change == "other folder" else "a/log")
    rows = 8 if change in ("touched", "other folder") else 12
    save(again, rows).close()
    again.touch()

    assert first_values(view(tmp_path / "store", again).train) == list(range(0, rows - 3, 2))
    assert stored_bytes(tmp_path / "store") == [again.read_bytes()]


def test_a_full_store_keeps_rare_classes_and_each_rows_number(tmp_path):
    noise = np.random.default_rng(0).integers(1 << 40, size=200_000).tolist()
    logs, store = tmp_path / "logs", tmp_path / "store"
    log = write(logs / "log.csv", "x,noise", *(f"{n + 1},{v}" for n, v in enumerate(noise)))
    write(logs / "labels.csv", "start,end,label", "1,80000,a", "80001,80300,rare", "80301,,a")
    data = {"labels": "labels.csv", "time": [], "window": 100, "stride": 100, "store_mb": 1}
    view(store, logs, "classify", **data).close()
    log.unlink()

    train = view(store, logs, "classify", **data, missing=[-999]).train

    windows = everything(train)[:, :, 0]
    assert windows[train.targets == train.classes.index("rare"), 0].tolist() == [
        80001,
        80101,
        80201,
    ]
    assert windows.max() > 199_900 and (np.diff(windows) == 1).all()
    assert 0.5e6 < open_store(store).size <= 1e6


def test_an_older_releases_lower_limit_removes_nothing(tmp_path):
    noise = np.random.default_rng(0).integers(1 << 40, size=200_000).tolist()
    log = write(tmp_path / "log.csv", "x", *noise)
    current = view(tmp_path / "store", log, store_mb=10)

    older = view(tmp_path / "store", log, store_mb=1)
    assert stored_bytes(tmp_path / "store") == [log.read_bytes()]

    current.close()
    older.refresh()
    assert open_store(tmp_path / "store").size <= 1e6


def test_payloads_keep_to_the_last_limit_while_no_dataset_is_open(tmp_path):
    view(tmp_path, store_mb=1).close()
    store, random = open_store(tmp_path), np.random.default_rng(0)
    for start in range(0, 30_000, 1000):
        rows = range(start, start + 1000)
        store.add_payloads([p for n in rows for p in payloads([n], noise=random.bytes(60).hex())])

    windows = everything(view(tmp_path, store_mb=2).train)[:, :, 0]

    assert store.size <= 1.25e6 and windows.max() > 29_990 and windows.min() > 5000


def test_one_bad_payload_costs_the_stored_others_nothing(tmp_path):
    wide = Payload("plant/pump", json.dumps({f"k{n}": 1 for n in range(4095)}).encode(), 1.7e9)
    open_store(tmp_path).add_payloads([*payloads(range(4)), wide, *payloads(range(4, 8))])

    assert first_values(view(tmp_path).train) == [0, 2, 4]


def test_an_alias_joins_a_topics_readings_from_before_and_after_a_renaming(tmp_path):
    renamed = [Payload("plant/pump", b'{"t": %d, "x2": %d}' % (n, n), 1.7e9) for n in range(6, 12)]
    open_store(tmp_path).add_payloads([*payloads(range(6)), *renamed])

    assert first_values(view(tmp_path, time="time").train) == [0, 2]
    aliases = {"x": "x2", "time": "t"}
    assert first_values(view(tmp_path, time="time", aliases=aliases).train) == [0, 2, 4, 6, 8]


def test_a_file_that_is_not_text_takes_no_room(tmp_path):
    write(tmp_path / "logs/log.csv", "time,x", *ramp(0, 4))
    (tmp_path / "logs/film.bin").write_bytes(bytes(range(256)) * 999)

    dataset = view(tmp_path / "store", tmp_path / "logs")

    assert "film.bin is not text" in dataset.notes[0]
    assert (
        sum(map(len, stored_bytes(tmp_path / "store")))
        == (tmp_path / "logs/log.csv").stat().st_size
    )


def test_a_stored_log_that_the_job_cannot_read_is_explained_by_its_own_name(tmp_path):
    log = write(tmp_path / "logs/log.csv", "time,x", *ramp(0, 4))
    view(tmp_path / "store", log.parent).close()
    log.unlink()

    with pytest.raises(InputError, match=r'logs/log.csv has no column "y"'):
        open_dataset(log.parent, job_for(channels=["y"]), tmp_path / "store")


def test_a_log_too_large_to_keep_is_read_again_when_its_folder_is_back(tmp_path):
    log = write(tmp_path / "log.json", json.dumps([{"x": n} for n in range(90_000)]))
    data = {"store_mb": 1, "window": 100, "stride": 100}
    view(tmp_path / "store", log, **data).close()

    assert len(view(tmp_path / "store", None, **data, missing=[-1]).train) == 0
    assert everything(view(tmp_path / "store", log, **data, missing=[-1]).train).max() > 89_800
