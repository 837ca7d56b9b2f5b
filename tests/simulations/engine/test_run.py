"""However a rehearsal saves time or memory, it gives what the plain virtual fleet gives."""

import os
import signal

import pytest
from support.clips import PITCHES, tone, write_sound
from support.fleet import Fleet
from support.logs import make_job

from aggregator.monitoring.lineage import read_model
from aggregator.monitoring.status import read_status
from covey.errors import CoveyError, GarbageError
from covey.job_file import parse_job
from covey.wire.envelope import Signer
from covey.wire.messages import Welcome
from simulations.engine import device, scheduler, storage
from simulations.engine.pools import local_pool
from simulations.engine.run import running
from simulations.engine.shortcuts import Checksums
from simulations.fleet.corpus import read_sources
from simulations.fleet.scenario import load_scenario
from simulations.fleet.splits import Partition, Split

JOBS = {
    "cnn": ["model.architecture=cnn", "release.every=2", "train.steps=2"],
    "async": ["aggregate.mode=async", "train.rounds=8"],
    "scaffold": ["train.method=scaffold"],
    "personal": ["personal.layers=['*']"],
    "masked": ["privacy.secure_aggregation=true"],
    "own baseline": ["model.task=anomaly", "model.architecture=pca", "anomaly.scope=device"],
}
ROUGH = {
    "link": "satellite",
    "work_seconds": [1, 20],
    "dropout": 0.1,
    "drift": 2,
    "group": [{"share": 0.2, "fault": "flip_labels"}, {"share": 0.3, "churn": 0.999999}],
}


@pytest.fixture(scope="module")
def pool():
    with local_pool(2) as pool:
        pool.costly_start = False  # So that it gets even these tiny jobs' work.
        yield pool


@pytest.fixture
def cramped(monkeypatch):
    def shrink():
        monkeypatch.setattr(device, "RESIDENT_DEVICES", 2)
        monkeypatch.setattr(storage, "RESIDENT_BYTES", 0)

    return shrink


def outcome(records, served):
    return read_model(records), read_status(records, running=False).traffic, served


def outcome_of(run):
    run.finish()
    return outcome(run.aggregator.records, [run.served(each) for each in run.devices])


@pytest.mark.parametrize("name", JOBS)
def test_shortcuts_processes_and_swapping_change_no_byte(name, pump_logs, pool, cramped):
    job = make_job(*JOBS[name])
    plain = Fleet(job, pump_logs).finish()
    plain.wait(2 * bool(job.personal.layers))
    cramped()

    with running(job, Partition(read_sources(pump_logs, job), Split(), 0), pool=pool) as run:
        ours = outcome_of(run)

    assert ours == outcome(plain.aggregator.records, [x.model for x in plain.devices.values()])
    assert run.env.scheduler.pooled > 10
    assert sum(hasattr(each, "core") for each in run.devices) == 2


def test_nor_do_they_under_a_rough_scenario(sources, pool, cramped):
    job = make_job(
        "train.rounds=6", "train.devices_per_round=8", "train.interval=1000", "release.rule=always"
    )
    fleet, scenario = Partition(sources, Split(20), 0), load_scenario(ROUGH)
    with running(job, fleet, scenario, shortcuts=False) as run:
        expected = outcome_of(run)
    cramped()

    with running(job, fleet, scenario, pool) as run:
        assert outcome_of(run) == expected
    assert run.departed


def test_processes_start_only_for_work_that_is_worth_them(sources, monkeypatch):
    def pooled():
        job = make_job("model.architecture=cnn", rounds=3)
        with local_pool(2) as pool, running(job, Partition(sources, Split(), 0), pool=pool) as run:
            run.finish()
        return run.env.scheduler.pooled

    monkeypatch.setattr(scheduler, "WARM_UP_SECONDS", 1000)
    assert not pooled()
    monkeypatch.setattr(scheduler, "WARM_UP_SECONDS", 0)
    assert pooled()


def test_recordings_can_go_to_other_processes(tmp_path, monkeypatch):
    for mic in range(2):
        for name, pitch in PITCHES.items():
            write_sound(tmp_path / f"mic-{mic}" / name / "take.wav", tone(pitch, 4))
    data = {"source": "sound", "rate": 8000, "window": 2000, "labels": "folder"}
    job = parse_job({"name": "-", "data": data, "model": {"task": "classify"}})
    fleet = Partition(read_sources(tmp_path, job), Split(), 0)
    monkeypatch.setattr(scheduler, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(scheduler, "_QUICK_SECONDS", 0)

    with local_pool(2) as pool, running(job, fleet, pool=pool) as run:
        run.finish()

    assert run.env.scheduler.pooled


def test_a_process_that_dies_is_an_error_and_not_a_hang():
    def die(_):
        os.kill(os.getpid(), signal.SIGKILL)

    with local_pool(1) as pool, pytest.raises(CoveyError, match="Lower --processes"):
        list(pool.each(die, [(pool.share(None),)]))


def test_the_stand_in_seal_is_worthless_outside_the_virtual_network():
    signer, real, message = Signer(b"k" * 32, Checksums()), Signer(b"k" * 32), Welcome()
    channel, real_channel = signer.channel(b"p" * 32), real.channel(b"p" * 32)
    sealed = channel.seal("topic", message)
    assert channel.open("topic", sealed) == message
    assert len(sealed) == len(real_channel.seal("topic", message))
    others = ("other", channel), ("topic", signer.channel(b"q" * 32)), ("topic", real_channel)
    for topic, opener in others:
        with pytest.raises(GarbageError):
            opener.open(topic, sealed)
