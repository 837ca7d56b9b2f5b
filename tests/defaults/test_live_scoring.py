"""Live scoring gives what `covey predict` gives, or says why it does not."""

import contextlib
import json
import socket

import numpy as np
import pytest
from log_samples import append, job_for, write
from paho.mqtt import publish
from support.fleet import Fleet
from support.live import Machine, reading
from support.logs import make_job

from aggregator.monitoring.lineage import read_model
from covey.data import FileFollower, Payload, SensorFeed, scan_windows
from covey.faults import Code
from covey.reactor import Reactor
from covey.wire.endpoint import Access
from edge_agent.model_files import ModelFiles
from edge_agent.serving.places import parse_places
from edge_agent.serving.service import Service

NOISE = np.random.default_rng(0).normal(size=5000).round(3).tolist()
START = 1_750_000_000


def records(rows, start=START, **fields):
    return [{"time": start + n, "x": NOISE[n], **fields} for n in rows]


def push(feed, values, now=0.0, topic="t"):
    return feed.push([(topic, json.dumps(each).encode()) for each in values], now)


def scored(batches):
    """Each window with its group and its time, in any order."""
    return sorted(
        (place.get("group"), place["time"], window.tolist())
        for batch in batches
        for place, window in zip(batch.places(), batch.windows, strict=True)
    )


def offline(tmp_path, values, data):
    return scored(scan_windows(write(tmp_path / "all.jsonl", *map(json.dumps, values)), data))


@pytest.mark.parametrize("turn", [1, 7])
@pytest.mark.parametrize("at_once", [1, 5, 90])
def test_units_that_take_turns_are_scored_live_as_they_are_offline(tmp_path, turn, at_once):
    data = job_for(group="unit", window=10, stride=3).data
    values = [
        {"time": START + n, "x": NOISE[n + 500 * unit], "unit": unit}
        for first in range(0, 210, turn)
        for unit in (1, 2)
        for n in range(first, first + turn)
    ]
    feed, log = SensorFeed(data), write(tmp_path / "logs" / "log.csv", "time,x,unit")
    follower, from_topic, from_log = FileFollower(log.parent, data), [], []
    list(follower.poll(0))

    for at in range(0, len(values), at_once):
        from_topic += push(feed, part := values[at : at + at_once], at)
        append(log, "".join("{time},{x},{unit}\n".format(**each) for each in part))
        from_log += follower.poll(at)

    assert scored(from_topic) == scored(from_log) == offline(tmp_path, values, data)
    assert [group for group, *_ in scored(from_topic)] == ["1"] * 67 + ["2"] * 67


def test_units_on_topics_of_their_own_are_kept_apart_by_their_group():
    feed, batches = SensorFeed(job_for(group="unit").data), []
    for n in range(10):
        for unit in "ab":
            batches += push(feed, records([n], unit=unit), n, f"plant/{unit}")

    assert [(each.source, *each.groups) for each in batches] == [
        ("plant/a", "a"),
        ("plant/b", "b"),
    ] * 4


def test_a_machine_that_rests_at_weekends_is_scored_live_as_it_is_offline(tmp_path):
    data, days = job_for(window=14).data, [day for day in range(140) if day % 7 < 5]
    values = [{"time": START + 3600 * (24 * day + 8), "x": NOISE[day]} for day in days]
    values = [{**each, "time": each["time"] + 600 * n} for each in values for n in range(2)]
    feed = SensorFeed(data)

    live = scored(batch for each in values for batch in push(feed, [each], each["time"]))

    # It can know only in the second week that such pauses are routine.
    assert live[5:] == offline(tmp_path, values, data)[5 - len(live) :] and len(live) > 80


def test_a_feed_goes_on_from_earlier_payloads_and_gives_none_of_their_windows(tmp_path):
    data, values = job_for(window=32, stride=1).data, records(range(1600))
    feed = SensorFeed(data, [Payload("t", json.dumps(each).encode(), 0) for each in values[:1569]])

    live = push(feed, values[1569:], 1) + push(feed, [], 2)

    assert scored(live) == offline(tmp_path, values, data)[-31:]


@pytest.mark.parametrize("start", [0, START])
def test_history_that_is_published_again_gives_no_prediction(tmp_path, start):
    data, values = job_for().data, records(range(300), start)
    feed = SensorFeed(data)
    live = push(feed, values[:200], 0)

    for second in range(1, 20):
        assert push(feed, values[second * 10 - 10 : second * 10], second) == []
    assert feed.stopped(19).code is Code.ONLY_HISTORY
    for n in range(200, 300):  # It goes on, while history still trickles in.
        live += push(feed, [values[n - 150], values[n]], n)

    assert scored(live) == offline(tmp_path, values, data) and not feed.stopped(299)


@pytest.mark.parametrize("start", [0, START])
def test_new_readings_are_scored_though_the_clock_was_set_back(start):
    feed = SensorFeed(job_for().data)
    push(feed, records(range(100), start))

    assert len(scored(push(feed, records(range(100, 200), start - 100), 1))) == 49


def test_one_stray_message_does_not_shut_out_the_live_topic():
    feed = SensorFeed(job_for().data)
    push(feed, records([0]), 0, "plant/old")

    live = [batch for n in range(1, 30) for batch in push(feed, records([n]), n, "plant/pump")]

    assert {each.source for each in live} == {"plant/pump"} and len(live) > 7


def test_readings_that_give_no_window_are_reported_live_and_by_predict(tmp_path):
    data, notes = job_for(window=16).data, []
    bursts = [{"time": START + n + 100 * (n // 10), "x": NOISE[n]} for n in range(200)]
    feed, follower = SensorFeed(data), FileFollower(tmp_path / "logs", data)
    list(follower.poll(0))

    for n in range(0, 200, 10):
        write(tmp_path / f"logs/{n}.jsonl", *map(json.dumps, bursts[n : n + 10]))
        assert not push(feed, bursts[n : n + 10], n) and not list(follower.poll(n))
    assert feed.stopped(190).code is follower.stopped(190).code is Code.SHORT_RECORDINGS

    log = write(tmp_path / "log", *map(json.dumps, bursts + records(range(20), START + 9000)))
    assert len(scored(scan_windows(log, data, notes))) == 3
    assert "200 of its 220 rows give no prediction" in notes[0]


def test_the_first_payload_after_a_rest_finds_no_sensor_absent():
    feed = SensorFeed(job_for(channels=["x", "y"]).data)
    for now in (*range(30), *range(200_000, 200_030)):
        for topic in "xy":
            push(feed, [{"time": START + now, topic: NOISE[now % 999]}], now, topic)
            assert feed.absent() == () and not feed.stopped(now)


@pytest.fixture(scope="module")
def release(pump_logs):
    return read_model(Fleet(make_job(), pump_logs).finish().aggregator.records)


@pytest.fixture
def serving(release, tmp_path):
    (tmp_path / "model.onnx").write_bytes(release)

    def start(port, predictions="plant/predictions"):
        sensors, to = f"mqtt://127.0.0.1:{port}/plant/#", predictions
        to = to if "://" in to else f"mqtt://127.0.0.1:{port}/{to}"
        return Service(parse_places(None, sensors, to), tmp_path, ModelFiles(tmp_path), Reactor())

    return start


def send(machine, rows):
    for row in rows:
        machine.send(json.dumps(reading(row, np.random.default_rng(row))))


def subscribed(processes, times=1):
    processes.until(lambda: processes.log("mosquitto").count(" plant/#") >= times)


LOGGED = "allow_anonymous true", "log_type subscribe"


def test_a_restart_misses_no_window_and_a_retained_message_is_no_reading(processes, serving):
    port = processes.mosquitto(*LOGGED)
    stale = json.dumps(reading(9999, np.random.default_rng(0)))
    publish.single("plant/old", stale, 1, True, "127.0.0.1", port)

    with contextlib.closing(Machine(port)) as machine:
        for start, rows in enumerate((range(40), range(40, 48)), 1):
            with serving(port) as service:
                subscribed(processes, start)
                send(machine, rows)
                processes.until(lambda rows=rows: len(machine.predictions) >= rows.stop // 4 - 1)
                assert len(service.recording.newest(1 << 20)) == rows.stop

    assert [(each["source"], each["row"]) for each in machine.predictions] == [
        ("plant/pump", row) for row in range(8, 49, 4)
    ]


def test_doctor_fails_a_topic_that_has_only_a_retained_message(processes, tmp_path, monkeypatch):
    from edge_agent.doctor import call, checks
    from edge_agent.policy import Policy

    port = processes.mosquitto()
    publish.single("plant/old", '{"x": 1}', 1, True, "127.0.0.1", port)
    monkeypatch.setattr(call, "ANSWER_SECONDS", 1.0)
    flags = checks.DoctorFlags(
        tmp_path, None, f"mqtt://127.0.0.1:{port}/plant/#", *[None] * 3, Access(), Access(), None
    )

    (finding,) = (each for each in checks.examine(flags, Policy()) if each.check == "sensors")

    assert finding.result == "failed" and "only retained" in finding.detail


def test_predictions_that_the_broker_denies_are_kept_reported_and_sent_later(
    processes, serving, tmp_path
):
    import signal

    acl = write(tmp_path / "acl", "topic read plant/#", "topic write plant/pump")
    port = processes.mosquitto(*LOGGED, f"acl_file {acl}")

    with contextlib.closing(Machine(port)) as machine, serving(port) as service:
        subscribed(processes)
        send(machine, range(84))
        assert processes.until(lambda: service.health(0).stopped).code is Code.PREDICTIONS_DENIED

        write(acl, "topic readwrite plant/#")
        processes.running["mosquitto"].send_signal(signal.SIGHUP)
        processes.until(lambda: len(machine.predictions) == 20 and not service.health(0).stopped)

    assert [each["row"] for each in machine.predictions] == list(range(8, 85, 4))


def test_a_stalled_broker_of_predictions_never_holds_scoring_up(processes, serving):
    port = processes.mosquitto(*LOGGED)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"mqtts://127.0.0.1:{mute.getsockname()[1]}/out"
        with contextlib.closing(Machine(port)) as machine, serving(port, url) as service:
            subscribed(processes)
            with mute.accept()[0] as handshake:
                send(machine, range(84))
                processes.until(lambda: len(service._sink.waiting) == 20)
                handshake.setblocking(False)
                assert handshake.recv(1 << 16)
                with pytest.raises(BlockingIOError):  # Its first try has not ended yet.
                    handshake.recv(1)
            trouble = processes.until(lambda: service.health(0).stopped)

    assert trouble.code is Code.PREDICTIONS_UNDELIVERED
