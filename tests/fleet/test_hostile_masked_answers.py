"""Nobody can check a masked answer. Whatever one holds, the other devices keep their epsilon."""

import dataclasses

import numpy as np
import pytest
from support.fleet import Fleet
from support.logs import make_job, write_fleet

from covey.algorithms.algorithm import Change
from covey.codec import from_bytes
from covey.privacy.ledger import read_ledger
from covey.privacy.masks import MaskedVector, Shape
from covey.privacy.surveys import SIZES
from covey.stages import DeviceStages
from covey.wire.envelope import Signer
from covey.wire.instructions import Query, Score, Train
from simulations.rehearsal import simulate

BOTH = "privacy.secure_aggregation=true", "privacy.epsilon=100", "train.steps=2"
CLASSES = 'model.classes=["idle", "run", "stall"]'
UNITS = "privacy.normalisation={flow=[12, 2], heat=[307, 14]}"


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return write_fleet(tmp_path_factory.mktemp("seven"), devices=7, rows=60)


def forging(monkeypatch, fleet, kind, forge):
    """pump-0 masks what `forge` makes of its vector, in each answer to this kind of instruction."""
    honest, key = DeviceStages._mask, Signer(fleet.world.secret("pump-0")).public

    def mask(self, instruction, tallies, job):
        spared = isinstance(instruction, Query) and instruction.kind != SIZES
        if self._signer.public == key and isinstance(instruction, kind) and not spared:
            forge(tallies)
        return honest(self, instruction, tallies, job)

    monkeypatch.setattr(DeviceStages, "_mask", mask)


def test_a_sum_that_is_pushed_to_where_it_wraps_does_not_magnify_an_update(logs, monkeypatch):
    def halfway(tallies):
        tallies._values[:] = 1 << (tallies.shape.bits - 1)

    def merged(pull):
        """With the same noise, and only pump-1's update not all zeros."""
        settings = "privacy.clip=0.5", "aggregate.momentum=0"
        fleet = Fleet(make_job(*BOTH, CLASSES, UNITS, *settings, devices=7), logs)
        forging(monkeypatch, fleet, Train, halfway)
        for name, host in fleet.devices.items():

            def run(work, honest=host.worker.run, factor=pull * (name == "pump-1")):
                done = honest(work)
                trained = isinstance(done, Change)
                return dataclasses.replace(done, delta=done.delta * factor) if trained else done

            host.worker.run = run
        fleet.until(lambda: fleet.round == 1)
        return 7 * from_bytes(fleet.aggregator.store.rows["algorithm/velocity"])

    assert 0.4 < np.linalg.norm(merged(1000) - merged(0)) <= 0.5


@pytest.mark.parametrize("word_bytes", [7, 8])
@pytest.mark.parametrize("eighths", range(8))
def test_folding_keeps_sums_as_near_as_they_were_wherever_they_lie(eighths, word_bytes):
    shape, own = Shape(3, 3, 6, word_bytes), np.array([-1.0, 0.0, 1.0])

    def total(answer):
        tallies, forged = MaskedVector.of(shape, 3, answer / 2**16, answer), MaskedVector(shape)
        forged._words[:], forged._values[:] = eighths << 61, eighths << 3
        tallies.add(forged.pack())
        tallies.fold()
        return np.r_[tallies.numbers * 2**16, tallies.values]

    assert (np.abs(total(own) - total(0 * own)) <= np.abs([*own, *own])).all()
    assert eighths or total(own).tolist() == [*own, *own]


@pytest.mark.parametrize("kind", [Query, Score])
def test_whether_a_forged_sum_adds_up_is_not_given_away(kind, logs, monkeypatch):
    """If it were asked again, the forger would learn which side of its guess the exact sum lay."""

    def outcome(less):
        def lower(tallies):
            tallies._words[:1] -= np.uint64(less << 24)

        settings = "release.every=1", "train.patience=1", *[UNITS] * (kind is Score)
        job = make_job(*BOTH, CLASSES, *settings, "privacy.delta=0.01", devices=7, rounds=2)
        fleet = Fleet(job, logs)
        with monkeypatch.context() as patch:
            forging(patch, fleet, kind, lower)
            fleet.until(lambda: fleet.core.done, 600)
        states = [each.state for each in fleet.lineage]
        return states, read_ledger(fleet.aggregator.records), fleet.weights.tolist()

    assert outcome(10_000) == outcome(0)


def test_class_names_are_not_taken_from_a_sum_that_a_device_could_forge(logs):
    fleet = Fleet(make_job(*BOTH, UNITS, devices=7), logs)
    fleet.wait(60)
    assert "List them in model.classes" in fleet.status.waiting
    assert not read_ledger(fleet.aggregator.records).spent


def test_a_rehearsal_takes_the_classes_from_the_logs_and_says_so(logs, tmp_path):
    job, said = make_job(*BOTH, UNITS, devices=7, rounds=1), []
    assert simulate(job, logs, tmp_path, on_notice=said.append).rounds == 1
    assert any("model.classes" in each.text for each in said)
