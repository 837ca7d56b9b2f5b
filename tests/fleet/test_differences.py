"""Where devices are rarely chosen, each step leads from the live release."""

import msgspec
import numpy as np
import pytest
from support.fleet import Fleet
from support.logs import make_job, write_fleet, write_log

from aggregator.controls import Rollback
from aggregator.monitoring.lineage import read_model
from covey.datasets import open_dataset
from covey.evaluation import evaluate
from covey.predictor import Predictor
from covey.wire.messages import Order

RARELY = "train.devices_per_round=1", "train.steps=5", "train.interval=5", "release.rule=always"
SMALL = "compression.step_bytes=400", "compression.update_bytes=400"


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return write_fleet(tmp_path_factory.mktemp("many"), 12, rows=100)


def job(*settings, rounds=40):
    return make_job(*RARELY, *settings, devices=12, rounds=rounds, architecture="mlp")


def steps_in_each_path(fleet):
    paths = (path for order in fleet.sent(Order) for path in order.paths)
    return [len(msgspec.msgpack.decode(path.data)) for path in paths]


def all_serve_the_release(fleet):
    return {host.model for host in fleet.devices.values()} == {read_model(fleet.aggregator.records)}


def test_a_device_gets_one_step_for_each_model_and_the_model_learns(logs, tmp_path):
    fleet = Fleet(job(*SMALL), logs).finish()

    assert max(steps_in_each_path(fleet)) == 1
    assert fleet.status.release == 4 and all_serve_the_release(fleet)
    model, unseen = (
        Predictor(read_model(fleet.aggregator.records)),
        write_log(tmp_path / "log.csv", 99),
    )
    assert evaluate(model, job(), open_dataset(unseen, job()).train)["accuracy"] > 0.95
    assert len(fleet.aggregator.records.names("step/")) == 4


def test_with_more_devices_in_each_round_it_gets_each_missed_step(logs):
    fleet = Fleet(job(*SMALL, "train.devices_per_round=2", rounds=10), logs).finish()

    assert max(steps_in_each_path(fleet)) > 3


def test_a_newcomer_catches_up_by_the_releases_and_a_rollback_sends_no_weights(logs):
    fleet = Fleet(job(*SMALL), logs).finish()
    fleet.world.wire.clear()
    fleet.control(Rollback())
    fleet.wait(60)
    assert steps_in_each_path(fleet) == [] and set(fleet.serving().values()) == {3}

    fleet.add("new", logs / "pump-0")
    fleet.until(lambda: all_serve_the_release(fleet))
    assert 1 < max(steps_in_each_path(fleet)) <= 3


def test_restarts_of_the_aggregator_change_no_weight(logs):
    settings = *SMALL, "release.every=20", "release.stages=[]"
    calm, fleet = Fleet(job(*settings), logs).finish(), Fleet(job(*settings), logs)
    for round in (3, 19, 27):
        fleet.until(lambda round=round: fleet.round == round)
        fleet.aggregator.start()

    np.testing.assert_array_equal(fleet.finish().weights, calm.weights)


@pytest.mark.parametrize("ratio", [10, 25])
def test_a_stated_ratio_is_reached(ratio, logs):
    fleet = Fleet(job(f"compression.ratio={ratio}", "model.options.width=256"), logs).finish()

    assert ratio <= fleet.status.traffic.ratio < 2 * ratio
