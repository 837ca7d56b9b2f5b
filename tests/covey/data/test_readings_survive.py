"""Readings outlast edits, rotation, interruptions and a full disk, and are each used once."""

import errno
import gzip
import json
import os
import shutil
import sqlite3
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from log_samples import append, first_values, job_for, ramp, write

from covey.data import Dataset, Payload, ReadingStore, open_store
from covey.data import dataset as dataset_module
from covey.data.intake import RowIntake
from covey.datasets import example_spec
from covey.errors import CoveyError


def view(store, path=None, task="anomaly", **data):
    dataset = Dataset(path, example_spec(job_for(task, **data)), store)
    dataset.refresh()
    return dataset


def values(dataset):
    return sorted(x for rows in dataset.rows() for x in rows["values"][:, 0].tolist())


def stored_values(store, **data):
    """From the store alone: with no file and no cache."""
    shutil.rmtree(store / "views", ignore_errors=True)
    return values(view(store, **data))


def noisy(start, stop):
    """Lines of time, x and a column that does not compress."""
    noise = np.random.default_rng(start).integers(1 << 40, size=stop - start).tolist()
    return [f"{line},{each}" for line, each in zip(ramp(start, stop), noise, strict=True)]


def payload(n, padding=0):
    noise = np.random.default_rng(n).bytes(padding).hex()
    return Payload("pump", json.dumps({"time": n, "x": n, "noise": noise}).encode(), 1.7e9)


def disk_full(*_):
    raise sqlite3.OperationalError("database or disk is full")


def before(monkeypatch, owner, name, action, call=1):
    """Run `action` just before the given call of a method."""
    method, calls = getattr(owner, name), []

    def patched(*arguments):
        calls.append(name)
        if len(calls) == call:
            action()
        return method(*arguments)

    monkeypatch.setattr(owner, name, patched)


def test_a_topic_that_gives_one_payload_at_a_time_keeps_to_the_limit(tmp_path):
    view(tmp_path, store_mb=1).close()
    store = open_store(tmp_path)

    for n in range(40):
        store.add_payloads([payload(n, 40_000)])

    assert store.size <= 1.25e6
    kept = values(view(tmp_path, store_mb=2))
    assert len(kept) > 15 and kept == list(range(40 - len(kept), 40))


def test_payloads_that_are_refused_can_be_stored_again_without_repeats(tmp_path, monkeypatch):
    view(tmp_path, store_mb=1).close()
    store, batch = open_store(tmp_path), [payload(n, 40_000) for n in range(40)]
    monkeypatch.setattr("covey.data.store.eviction_order", disk_full)

    with pytest.raises(CoveyError, match="free disk space"):
        store.add_payloads(batch)

    assert store.size == 0 and not store.sources()


def test_undoing_a_short_stride_brings_back_the_rows_that_had_no_room(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset_module, "_INDEX_BYTES", 24 * 10_000)
    log, store = write(tmp_path / "log.csv", "time,x", *ramp(0, 30_000)), tmp_path / "store"
    mistaken = view(store, log, stride=1)
    assert len(values(mistaken)) < 10_000
    mistaken.close()

    assert len(values(view(store, log, stride=4))) == 30_000


def test_a_lower_limit_gives_disk_space_back(tmp_path):
    log, store = write(tmp_path / "log.csv", "time,x,n", *noisy(0, 200_000)), tmp_path / "store"
    view(store, log).close()
    assert (store / "readings.db").stat().st_size > 2e6

    view(store, log, store_mb=1).close()

    assert (store / "readings.db").stat().st_size < 1.2e6


def test_a_full_store_takes_in_a_new_log_that_is_longer_than_the_view(tmp_path):
    logs, store = tmp_path / "logs", tmp_path / "store"
    logs.mkdir()
    dataset = view(store, logs, store_mb=1)
    while open_store(store).size < 0.97e6:
        open_store(store).add_payloads([Payload("other", os.urandom(10_000), 1.7e9)])

    write(logs / "log.csv", "time,x,n", *noisy(0, 100_000))
    dataset.refresh()
    dataset.close()

    assert 99_999 in stored_values(store, store_mb=1)


def test_a_full_disk_while_a_deleted_log_is_read_is_explained_and_passes(tmp_path, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    log, store = write(tmp_path / "logs/log.csv", "time,x", *ramp(0, 8)), tmp_path / "store"
    view(store, log.parent).close()
    log.unlink()
    dataset = Dataset(log.parent, example_spec(job_for(missing=[-1])), store)

    with monkeypatch.context() as patch, pytest.raises(CoveyError, match="free disk space"):
        patch.setattr(tempfile, "TemporaryDirectory", full)
        dataset.refresh()

    assert dataset.refresh() and values(dataset) == list(range(8))


def test_windows_can_be_read_after_a_refresh_that_failed(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset_module, "_MEMORY_BYTES", 0)
    log = write(tmp_path / "log.csv", "time,x", *ramp(0, 8))
    dataset = view(tmp_path / "store", log)
    append(log, "8,8\n9,9\n")
    monkeypatch.setattr(ReadingStore, "_write", disk_full)

    with pytest.raises(CoveyError, match="free disk space"):
        dataset.refresh()

    assert first_values(dataset.train) == [0, 2, 4, 6]


def test_labels_that_change_while_the_disk_is_full_are_applied(tmp_path, monkeypatch):
    logs = write(tmp_path / "logs/log.csv", "time,x", *ramp(0, 8)).parent
    write(logs / "labels.csv", "start,end,label", "0,7,idle")
    dataset = view(tmp_path / "store", logs, "classify", labels="labels.csv")
    write(logs / "labels.csv", "start,end,label", "0,7,running")

    with monkeypatch.context() as patch, pytest.raises(CoveyError, match="free disk space"):
        patch.setattr(ReadingStore, "_save", disk_full)
        dataset.refresh()
    dataset.refresh()

    assert dataset.train.classes == ("running",)


def test_a_log_that_was_half_copied_is_known_after_it_is_zipped(tmp_path, monkeypatch):
    log, store = write(tmp_path / "logs/log.csv", "time,x", *ramp(0, 30_000)), tmp_path / "store"
    dataset = Dataset(log.parent, example_spec(job_for()), store)
    before(monkeypatch, ReadingStore, "_write", disk_full, call=2)
    with pytest.raises(CoveyError):
        dataset.refresh()
    dataset.close()

    log.with_name("log.csv.1.gz").write_bytes(gzip.compress(log.read_bytes()))
    log.unlink()

    assert values(view(store, log.parent)) == list(range(30_000))


@pytest.mark.parametrize("step", [(RowIntake, "catch_up"), (ReadingStore, "write")])
@pytest.mark.parametrize("known", [False, True])
def test_a_log_that_rotates_during_a_refresh_is_used_once(tmp_path, monkeypatch, step, known):
    def rotate():
        append(log.rename(log.with_name("log.csv.1")), "10,10\n" * known)
        write(log, "time,x", *ramp(100, 104))

    log, store = write(tmp_path / "logs/log.csv", "time,x", *ramp(-40, 8)), tmp_path / "store"
    dataset = Dataset(log.parent, example_spec(job_for()), store)
    if known:
        dataset.refresh()
    append(log, "8,8\n9,9\n")
    before(monkeypatch, *step, rotate)

    dataset.refresh()
    dataset.refresh()

    expected = [*range(-40, 10 + known), *range(100, 104)]
    assert values(dataset) == expected
    dataset.close()
    assert stored_values(store) == expected


def test_a_lone_log_keeps_the_lines_written_just_before_it_rotates(tmp_path):
    log, store = write(tmp_path / "logs/log.csv", "time,x", *ramp(0, 8)), tmp_path / "store"
    write(tmp_path / "logs/another device.csv", "time,x", *ramp(50, 58))
    dataset = view(store, log)
    append(log, "8,8\n9,9\n")
    log.rename(log.with_name("log.csv.1"))
    write(log, "time,x", *ramp(100, 108))

    for _ in range(2):
        dataset.refresh()
        assert values(dataset) == [*range(10), *range(100, 108)]


def test_a_log_that_is_empty_for_a_moment_while_it_is_saved_is_used_once(tmp_path):
    log, store = write(tmp_path / "logs/log.csv", "time,x", *ramp(0, 8)), tmp_path / "store"
    dataset = view(store, log.parent)

    for lines in ([], ["time,x", *ramp(0, 12)]):
        write(log, *lines)
        dataset.refresh()

    assert first_values(dataset.train) == [0, 2, 4, 6, 8]
    dataset.close()
    assert stored_values(store) == list(range(12))


def test_closing_one_view_leaves_the_others_windows_readable(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset_module, "_MEMORY_BYTES", 0)
    log, store = write(tmp_path / "log.csv", "time,x", *ramp(0, 8)), tmp_path / "store"
    kept = view(store, log)

    for start in (8, 10, 12):
        append(log, f"{start},{start}\n{start + 1},{start + 1}\n")
        view(store, log).close()
        view(store, None, gap=start).close()

    assert first_values(kept.train) == [0, 2, 4]
    assert kept.refresh() and values(kept) == list(range(14))


@pytest.mark.parametrize("change", ["saved again", "rotated over it"])
def test_a_log_is_not_mistaken_for_one_that_had_only_the_same_header(tmp_path, change):
    logs, store = tmp_path / "logs", tmp_path / "store"
    quiet = write(logs / "log.csv.1", "time,x")
    log = write(logs / "log.csv", "time,x", *ramp(0, 8))
    dataset = view(store, logs)

    quiet.unlink()
    if change == "saved again":
        os.utime(log, (1, 1))
    else:
        append(log.rename(quiet), "\n")
    dataset.refresh()

    assert values(dataset) == list(range(8))


def test_views_see_each_payload_once_while_another_thread_records(tmp_path):
    store, views = open_store(tmp_path), [view(tmp_path), view(tmp_path, missing=[-1])]
    batches = [[payload(n, 500) for n in range(at, at + 5)] for at in range(0, 1000, 5)]

    with ThreadPoolExecutor(1) as recording:
        saves = [recording.submit(store.add_payloads, batch) for batch in batches]
        while not saves[-1].done():
            for each in views:
                each.refresh()

    for each in views:
        each.refresh()
        assert values(each) == list(range(1000))


def test_a_log_that_was_read_but_never_copied_is_used_once_after_rotation(tmp_path, monkeypatch):
    log = write(tmp_path / "logs/log.csv", "time,x", *ramp(0, 8))
    dataset = Dataset(log.parent, example_spec(job_for()), tmp_path / "store")
    before(monkeypatch, ReadingStore, "_write", disk_full)
    with pytest.raises(CoveyError):
        dataset.refresh()

    append(log.rename(log.with_name("log.csv.1")), "8,8\n")
    dataset.refresh()

    assert values(dataset) == list(range(9))
