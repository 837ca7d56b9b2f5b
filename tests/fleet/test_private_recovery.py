"""Private fleets whose devices leave, or send nonsense under their masks."""

import numpy as np
import pytest
from support.fleet import Fleet
from support.logs import make_job, write_fleet

from aggregator.jobs.records import Participation
from aggregator.monitoring.lineage import read_model
from covey.predictor import Predictor
from covey.privacy import surveys
from covey.privacy.ledger import read_ledger
from covey.stages import mask
from covey.wire.instructions import Unmask
from edge_agent.core import Leave
from edge_agent.settings import standing_requirement

MASKS, NOISE = "privacy.secure_aggregation=true", "privacy.epsilon=8"
CLASSES = 'privacy.classes=["idle", "run", "stall"]'
SCALES = "privacy.normalisation={flow=[12, 2], heat=[307, 14]}"
QUICK = "train.steps=3", "release.stages=[]"


@pytest.fixture(scope="module")
def six(tmp_path_factory):
    return write_fleet(tmp_path_factory.mktemp("six"), devices=6, rows=48)


def test_the_turn_of_a_device_that_left_before_unmasking_is_on_disk(six):
    fleet = Fleet(make_job(MASKS, NOISE, CLASSES, SCALES, "train.interval=100", devices=6), six)
    fleet.until(
        lambda: any(
            isinstance(poll.exchange.instruction, Unmask) for poll in fleet.core.run.rounds.open
        )
    )
    fleet.devices["pump-0"].feed(Leave())
    fleet.wait(0.07)
    fleet.until(lambda: fleet.round == 1)
    key = f"participant/{fleet.address('pump-0')}"
    assert fleet.aggregator.records.need(key, Participation).merged == 1


def test_a_spent_budget_ends_training_with_a_release(six):
    settings = CLASSES, SCALES, "train.devices_per_round=3", "release.rule=always"
    fleet = Fleet(make_job(MASKS, NOISE, *QUICK, *settings, devices=6), six)
    fleet.until(lambda: fleet.round == 1)
    fleet.devices["pump-5"].feed(Leave())
    status = fleet.finish().status
    assert (status.round, status.release) == (3, 1)
    assert read_ledger(fleet.aggregator.records).spent <= 8
    assert "covey.rehearsal" in Predictor(read_model(fleet.aggregator.records)).metadata


def test_the_gate_waits_for_a_group_that_is_large_enough(pump_logs):
    fleet = Fleet(make_job(MASKS, CLASSES, SCALES, "release.stages=[]", rounds=2), pump_logs)
    fleet.until(lambda: fleet.round == 2)
    fleet.devices["pump-2"].feed(Leave())
    fleet.wait(20)
    fleet.devices["pump-2"].start()
    assert fleet.finish().status.release == 1


def test_a_quorum_never_closes_a_sum_under_its_least_size(six):
    settings = "privacy.min_group=6", "train.quorum=0.7"
    job = make_job(MASKS, CLASSES, SCALES, *QUICK, *settings, rounds=1, devices=6)
    assert Fleet(job, six).finish().round == 1


@pytest.mark.parametrize(("module", "name"), [(mask, "to_numbers"), (surveys, "answer")])
def test_a_sum_that_one_device_spoils_is_given_up(module, name, pump_logs, monkeypatch):
    honest, random = getattr(module, name), np.random.default_rng(0)

    def spoiled(*arguments):
        numbers = honest(*arguments)
        return numbers + random.normal(0, 1e4, len(numbers))

    monkeypatch.setattr(module, name, spoiled)
    fleet = Fleet(make_job(MASKS, CLASSES, *QUICK, rounds=1), pump_logs)
    fleet.until(lambda: any("do not add up" in each for each in fleet.notices))
    assert fleet.status.release is None


def test_an_owners_requirement_stands_until_it_is_lifted(tmp_path):
    given = None, "secure-aggregation=20", None, "none", None
    assert [standing_requirement(tmp_path, each) for each in given] == [0, 20, 20, 0, 0]
