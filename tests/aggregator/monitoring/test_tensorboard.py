"""Event files, as TensorBoard's own reader sees them. It drops a record whose checksum is wrong."""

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
