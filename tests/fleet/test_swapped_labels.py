"""One device of three has swapped two labels, in a solved job and in gradient rounds."""

import pytest
from support.fleet import Fleet
from support.gateways import GatewayHost
from support.logs import make_job, write_fleet, write_log

from aggregator.controls import Forget
from covey.wire.answers import Update
from covey.wire.messages import Report
from simulations.rehearsal import simulate

SWAPPED = "run", "idle", "stall"
SOLVED = ("model.architecture=features", "train.rounds=1")


@pytest.fixture
def logs(tmp_path):
    write_log(tmp_path / "logs" / "bad" / "log.csv", 2, rows=500, labels=SWAPPED)
    return write_fleet(tmp_path / "logs", devices=2)


def reasons(status):
    return {each.id: each.reason for each in status.devices if each.reason}


def means_sent(fleet, name=None):
    updates = (each.answer for each in fleet.sent(Report, name))
    return {each.id for each in updates if isinstance(each, Update) and each.class_means}


@pytest.mark.parametrize("settings", [SOLVED, ()])
def test_a_rehearsal_names_it_and_ships_a_model_without_it(settings, logs, tmp_path):
    said = []
    report = simulate(make_job(*settings), logs, tmp_path / "out", on_notice=said.append)

    assert report.release and report.metrics["accuracy"] > 0.95
    for texts in (report.notes, [each.text for each in said if each.warning]):
        assert any(x.startswith("bad: ") and "swapped idle, run" in x for x in texts)


@pytest.mark.parametrize(
    "setting",
    [
        "aggregate.rule=mean",
        "aggregate.rule=median",
        "aggregate.mode=async",
        "train.method=scaffold",
        "train.method=gradient",
    ],
)
def test_it_is_left_out_until_it_is_repaired(setting, logs):
    fleet = Fleet(make_job(setting, "train.interval=10", rounds=10), logs, survey_every=5)
    fleet.until(lambda: fleet.round == 2)
    fleet.aggregator.start()
    fleet.until(lambda: fleet.round == 5)
    assert reasons(fleet.status).keys() == {"bad"} and fleet.device("bad").state == "failing"
    assert fleet.alerts()["disagreeing_device"].devices == ["bad"]
    assert fleet.device("bad").updates["merged"] <= ("async" in setting)

    write_log(logs / "bad" / "log.csv", 2, rows=500)
    fleet.finish()

    assert not reasons(fleet.status) and fleet.device("bad").updates["merged"] >= 3
    assert [len(means_sent(fleet, name)) for name in fleet.devices] == [2, 1, 1]


def test_the_weights_are_those_of_a_fleet_without_it(tmp_path):
    job = make_job("compression.ratio=1", devices=3)
    logs = write_fleet(tmp_path / "logs")
    without, joined = Fleet(job, logs).finish(), Fleet(job, logs)
    joined.until(lambda: joined.round == 1)
    joined.add("bad", write_log(tmp_path / "bad.csv", 9, labels=SWAPPED))

    assert joined.finish().weights.tolist() == without.weights.tolist()
    assert joined.device("bad").updates["discarded"] == 1


@pytest.mark.parametrize("settings", [SOLVED, ()])
def test_a_repair_after_the_last_round_clears_its_name(settings, logs):
    fleet = Fleet(make_job(*settings), logs, survey_every=5).finish()
    fleet.wait(600)
    assert reasons(fleet.status).keys() == {"bad"}

    write_log(logs / "bad" / "log.csv", 2, rows=500)
    fleet.until(lambda: not reasons(fleet.status), 2 * 86400)


def test_a_gateway_screens_its_own_site(logs):
    fleet = Fleet(make_job())
    depot = GatewayHost(fleet.aggregator, "depot")
    for folder in sorted(logs.iterdir()):
        fleet.add(folder.name, folder, depot.token())
    fleet.finish()

    assert sum("bad: its labels contradict" in each for each in depot.notices) == 1
    assert sum("merged 2 of 3" in each for each in depot.notices) == 4


@pytest.mark.parametrize("settings", [SOLVED, ()])
def test_a_job_can_turn_it_off(settings, logs):
    fleet = Fleet(make_job("train.screen=false", *settings), logs).finish()
    assert fleet.device("bad").updates["merged"] == fleet.round and not means_sent(fleet)


@pytest.mark.parametrize("setting", ["privacy.secure_aggregation=true", "privacy.epsilon=50"])
def test_no_means_leave_a_device_under_privacy(setting, logs):
    given = (
        'model.classes=["idle", "run", "stall"]',
        "privacy.normalisation={flow=[12, 2], heat=[307, 14]}",
    )
    fleet = Fleet(make_job(setting, *given, rounds=1), logs).finish()
    assert fleet.device("bad").updates["merged"] == 1 and not means_sent(fleet)


def test_a_forgotten_devices_means_are_erased(logs):
    fleet = Fleet(make_job(rounds=1), logs).finish()
    fleet.control(Forget("bad"))
    assert len(fleet.aggregator.records.names("class means/")) == 2
