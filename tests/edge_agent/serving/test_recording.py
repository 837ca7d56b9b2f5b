import json
import sqlite3

import numpy as np
import pytest
from support.live import reading
from support.logs import make_job, write_log

from covey.data import Payload, ReadingStore
from covey.errors import CoveyError, InputError
from edge_agent.serving.recording import MAX_WAITING_BYTES, PayloadQueue, Recording


def opened(recording, job):
    dataset = recording.open(job)
    dataset.refresh()
    return dataset


def test_an_inbox_that_is_never_emptied_keeps_the_newest_within_its_bound():
    inbox = PayloadQueue()
    for second in range(100):
        inbox.put([Payload("topic", bytes(1 << 20), second)])

    seconds = [payload.arrived for payload in inbox.take()]

    assert seconds == list(range(101 - (MAX_WAITING_BYTES >> 20), 100)) and not inbox.take()
    assert [each.count for each in inbox.losses.faults] == [seconds[0]]


def test_a_slow_topic_fills_windows_across_surveys_and_a_restart(tmp_path):
    recording, random = Recording(None, tmp_path, lambda *_: None), np.random.default_rng(0)

    def publish(rows):
        for row in rows:
            recording.inbox.put([Payload("pump", json.dumps(reading(row, random)).encode(), row)])

    for start in range(0, 6, 2):
        publish([start, start + 1])
        with pytest.raises(InputError):
            opened(recording, make_job())
    publish([6, 7])
    assert len(opened(recording, make_job()).train) == 1

    publish(range(8, 40))
    recording.close()
    dataset = opened(Recording(None, tmp_path, lambda *_: None), make_job())
    assert (len(dataset.train), len(dataset.held_out)) == (6, 2)


def test_with_no_dates_the_topics_rows_are_newer_than_the_logs(tmp_path):
    recording = Recording(write_log(tmp_path / "log.csv"), tmp_path / "store", lambda *_: None)
    random = np.random.default_rng(0)
    payloads = [json.dumps(reading(row, random, (100, 0))).encode() for row in range(600)]
    recording.inbox.put([Payload("pump", payload, 0) for payload in payloads])

    held_out = opened(recording, make_job()).held_out

    assert held_out.take(np.arange(len(held_out)))[..., 0].min() > 100


def test_payloads_with_other_keys_are_the_reason_for_having_no_data(tmp_path):
    recording = Recording(None, tmp_path, lambda *_: None)
    recording.inbox.put([Payload("pump", b'{"pressure": 1}', 0)])

    with pytest.raises(InputError, match="none of the job's channels"):
        opened(recording, make_job())


def readings(rows):
    random = np.random.default_rng(0)
    return [Payload("pump", json.dumps(reading(row, random)).encode(), row) for row in rows]


def test_payloads_are_kept_before_any_job_is_known(tmp_path):
    recording = Recording(None, tmp_path, lambda *_: None)
    recording.start()
    recording.inbox.put(readings(range(40)))
    recording.close()

    dataset = opened(Recording(None, tmp_path, lambda *_: None), make_job())

    assert (len(dataset.train), len(dataset.held_out)) == (6, 2)


def test_opening_one_jobs_dataset_leaves_anothers_open(tmp_path):
    recording = Recording(None, tmp_path, lambda *_: None)
    recording.inbox.put(readings(range(40)))
    first = opened(recording, make_job())

    second = opened(recording, make_job("data.period=0.2"))
    recording.inbox.put(readings(range(40, 80)))

    assert first.refresh() and second.refresh()
    assert [sum(map(len, each.rows())) for each in (first, second)] == [80, 39]


def test_payloads_wait_out_a_full_disk(tmp_path, monkeypatch):
    def full(*_):
        raise sqlite3.OperationalError("database or disk is full")

    recording = Recording(None, tmp_path, lambda *_: None)
    recording.inbox.put(readings(range(20)))
    recording.save()
    recording.inbox.put(readings(range(20, 40)))
    with monkeypatch.context() as patch, pytest.raises(CoveyError, match="free disk space"):
        patch.setattr(ReadingStore, "_save", full)
        recording.save()

    assert sum(map(len, opened(recording, make_job()).rows())) == 40
