import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from log_samples import everything, first_values, job_for, write

from covey.data import Dataset, Payload, SensorFeed, open_store, scan_windows
from covey.datasets import example_spec

JOB = job_for("classify", channels=["x", "y"], target="label")


def push(feed, value, now=0.0, topic="sensors"):
    payload = value if isinstance(value, bytes) else json.dumps(value).encode()
    return [window for batch in feed.push([(topic, payload)], now) for window in batch.windows]


@pytest.mark.parametrize("period", [None, 2])
@pytest.mark.parametrize("long_form", [False, True])
def test_payloads_give_the_windows_that_a_file_of_them_gives(tmp_path, long_form, period):
    rng, records = random.Random(0), []
    for n in (*range(40), *range(90, 131)):
        time = f"2025-08-01T12:{n // 60:02}:{n % 60:02}Z"
        values = {"x": n, "y": -n} if n < 9 or n > 125 or rng.random() > 0.1 else {"x": n}
        long = [{"time": time, "sensor": name, "value": value} for name, value in values.items()]
        records += long if long_form else [{"time": time, "imu": values}]
    data = job_for(channels=["x", "y"], period=period).data
    feed = SensorFeed(data)

    live = [batch for r in records for batch in feed.push([("t", json.dumps(r).encode())], 0)]

    (whole,) = scan_windows(write(tmp_path / "log", *map(json.dumps, records)), data)
    np.testing.assert_array_equal(np.concatenate([batch.windows for batch in live]), whole.windows)
    assert tuple(time for batch in live for time in batch.times) == whole.times


def test_a_window_comes_with_its_last_reading_however_payloads_bunch():
    feed, rng, now = SensorFeed(JOB.data), random.Random(0), 1.7e9
    for n in range(300):
        now += rng.choice([0, 0, 1e-4, 1e-4, 1e-4, 0.5])
        windows = push(feed, {"x": n, "y": 0}, now)
        assert [window[-1, 0] for window in windows] == ([n] if n > 2 and n % 2 else [])


def test_a_bare_value_is_named_by_its_topic():
    feed, windows = SensorFeed(JOB.data), []
    for n in range(6):
        windows += push(feed, {"value": -n}, n, "plant/y")
        windows += push(feed, n, n + 0.01, "plant/x")

    assert windows[-1].tolist() == [[n, -n] for n in (2, 3, 4, 5)]


def test_bad_payloads_are_counted_and_break_nothing():
    feed = SensorFeed(JOB.data)
    bad = [b"\xff{", b"", b"[" * 99_999, b" " * (2 << 20), b'{"status": "up"}', b"null", b"[]"]

    windows = []
    for n in range(4):
        assert not any(push(feed, payload) for payload in bad)
        windows += push(feed, {"x": n, "y": "1"})

    assert [window[:, 0].tolist() for window in windows] == [[0, 1, 2, 3]]
    assert len(feed.notes) == 4


def test_rows_are_stored_for_training_across_restarts(tmp_path):
    for start, label in ((0, "idle"), (10, "busy")):
        records = [{"x": n, "y": 0, "label": label} for n in range(start, start + 5)]
        open_store(tmp_path).add_payloads([Payload("t", json.dumps(records).encode(), 1.7e9)])

    dataset = Dataset(None, example_spec(JOB), tmp_path)

    assert dataset.refresh()
    assert first_values(dataset.train) == [0, 10]
    assert [dataset.train.classes[at] for at in dataset.train.targets] == ["idle", "busy"]
    assert everything(dataset.train).shape == (2, 4, 2)


def test_a_dataset_may_be_refreshed_while_another_thread_feeds_it(tmp_path):
    dataset = Dataset(None, example_spec(JOB), tmp_path)
    store = open_store(tmp_path)

    def publish():
        for n in range(400):
            record = {"x": n, "y": 0, "label": "ab"[n // 200]}
            store.add_payloads([Payload("t", json.dumps(record).encode(), 1.7e9 + n)])

    with ThreadPoolExecutor() as pool:
        feeding = pool.submit(publish)
        while not feeding.done():
            dataset.refresh()
            assert (np.diff(everything(dataset.train)[:, :, 0]) == 1).all()
        feeding.result()

    dataset.refresh()
    assert first_values(dataset.train) == [*range(0, 197, 2), *range(200, 397, 2)]


def test_a_channel_that_stops_is_absent_until_it_returns():
    feed = SensorFeed(JOB.data)
    for now in range(40):
        push(feed, {"x": 1, "y": 2} if now < 20 else {"x": 1}, now)
        assert feed.absent() == (("y",) if now >= 30 else ())

    push(feed, {"x": 1, "y": 2}, 40)

    assert feed.absent() == () and not feed.idle(40)
    assert feed.idle(99) and feed.absent() == ()


def test_two_machines_under_one_wildcard_are_not_woven_together():
    feed, windows = SensorFeed(JOB.data), []
    for n in range(6):
        windows += push(feed, {"x": 1, "y": 1}, n, "plant/pump1")
        windows += push(feed, {"x": -1, "y": -1}, n + 0.5, "plant/pump2")

    assert windows and all((window == 1).all() for window in windows)
    assert "already come from plant/pump1" in feed.notes[0]


@pytest.mark.parametrize("renamed", [["y"], ["x", "y"], ["time"]])
def test_an_alias_resumes_a_renamed_stream_with_each_window_once(renamed):
    feed, rows = SensorFeed(job_for(channels=["x", "y"], time="time").data), []

    def publish(numbers):
        for n in numbers:
            keys = (
                f"new_{key}" if n >= 20 and key in renamed else key for key in ("time", "x", "y")
            )
            batches = feed.push([("t", json.dumps(dict.fromkeys(keys, n)).encode())], n)
            rows.extend(row for batch in batches for row in batch.rows.tolist())

    publish(range(20))
    assert feed.stopped(19) is None
    publish(range(20, 1500))
    assert ("no readable time" if renamed == ["time"] else '"y" can') in str(feed.stopped(1499))
    assert "new_" not in str(feed.stopped(1499)) and max(rows) < 30
    assert feed.stopped(9999) is None  # Nothing arrives any more.

    feed.use_aliases({name: f"new_{name}" for name in renamed})
    publish(range(1500, 1510))

    assert rows == list(range(4, 1511, 2))
    assert feed.stopped(1509) is None and not feed.behind


def test_added_aliases_come_after_a_releases_own_names():
    feed = SensorFeed(job_for().data)
    feed.use_aliases({"x": "other"})

    windows = [w for n in range(4) for w in push(feed, {"other": -1, "X (mm)": n}, n)]

    assert windows[0].ravel().tolist() == [0, 1, 2, 3]
