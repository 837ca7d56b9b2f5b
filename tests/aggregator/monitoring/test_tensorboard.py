"""Event files, as TensorBoard's own reader sees them. It drops a record whose checksum is wrong."""

import errno
import subprocess
import sys

import pytest
from support.fleet import Fleet
from support.logs import make_job
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from aggregator.jobs.journal import read_rounds
from aggregator.monitoring import tensorboard
from simulations import rehearsal


def series(reader, tag):
    events = reader.Reload().Scalars(tag)
    assert len({event.step for event in events}) == len(events)
    return {event.step: event.value for event in events}


@pytest.mark.parametrize("largest", [1 << 20, 100], ids=["one file", "a new file"])
def test_a_reader_follows_a_run_as_it_grows(pump_logs, tmp_path, monkeypatch, largest):
    monkeypatch.setattr(tensorboard, "_LARGEST_FILE", largest)
    fleet = Fleet(make_job("release.every=2", rounds=6), pump_logs)
    log, reader = tensorboard.EventLog(tmp_path), EventAccumulator(str(tmp_path / "tensorboard"))
    fleet.until(lambda: fleet.round == 2)  # Its candidate has no scores yet.
    log.catch_up(fleet.aggregator.records)
    assert list(series(reader, "train/loss")) == [1, 2]

    log.catch_up(records := fleet.finish().aggregator.records)
    rounds = read_rounds(records)
    assert series(reader, "train/loss") == pytest.approx({r.round: r.loss for r in rounds})
    assert series(reader, "held_out/accuracy") == pytest.approx(
        {each.round: each.metrics["accuracy"] for each in fleet.lineage}
    )
    assert reader.Scalars("train/merged")[-1].wall_time == rounds[-1].closed
    log.catch_up(records)
    assert len(list((tmp_path / "tensorboard").iterdir())) == (2 if largest == 100 else 1)


def test_a_simulation_replaces_its_last_events_and_no_others(pump_logs, tmp_path):
    theirs = tmp_path / "tensorboard" / "notes.txt"
    rehearsal.simulate(make_job(rounds=3), pump_logs, tmp_path)
    theirs.touch()
    rehearsal.simulate(make_job(rounds=2), pump_logs, tmp_path)
    assert list(series(EventAccumulator(str(theirs.parent)), "traffic/megabytes")) == [1, 2]
    assert theirs.exists()


def test_a_failed_write_is_raised_and_the_next_starts_afresh(pump_logs, tmp_path, monkeypatch):
    def disk_full(writer, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    fleet, log = Fleet(make_job(rounds=3), pump_logs), tensorboard.EventLog(tmp_path)
    log.catch_up(fleet.aggregator.records)
    records = fleet.finish().aggregator.records
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(tensorboard.RecordWriter, "write", disk_full)
        log.catch_up(records)

    log.catch_up(records)

    assert list(series(EventAccumulator(str(tmp_path / "tensorboard")), "train/loss")) == [1, 2, 3]


ALONE = """
import pathlib, sys, threading
sockets = []
sys.addaudithook(lambda event, _: event.startswith("socket.") and sockets.append(event))
from aggregator.monitoring.tensorboard import EventLog
log = EventLog(pathlib.Path(sys.argv[1]))._begin(after=None)
print(sockets, threading.active_count(), "torch" in sys.modules)
"""


def test_writing_takes_no_socket_no_thread_and_no_pytorch(tmp_path):
    said = subprocess.check_output([sys.executable, "-c", ALONE, tmp_path], text=True)

    assert said.split() == ["[]", "1", "False"]
    assert next((tmp_path / "tensorboard").iterdir()).stat().st_size > 0
