import pytest
from support.fleet import Fleet
from support.logs import make_job, write_log

from aggregator.controls import Pin, Rollback
from aggregator.monitoring.lineage import read_model

TURNED = "run", "idle", "stall"


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """In Lima, two of the states go by each other's names."""
    folder = tmp_path_factory.mktemp("cities")
    write_log(folder / "oslo" / "log.csv", 0)
    write_log(folder / "lima" / "log.csv", 1, labels=TURNED)
    return folder


def cities(logs, *settings, rounds=6):
    job = make_job("cohorts.tag=city", "cohorts.rounds=4", *settings, rounds=rounds, devices=4)
    fleet = Fleet(job)
    fleet.add("a", logs / "oslo", tags={"city": "oslo"})
    fleet.add("b", logs / "oslo", tags={"city": "oslo"})
    fleet.add("c", logs / "lima", tags={"city": "lima"})
    fleet.add("d", logs / "oslo")
    return fleet


def live(fleet):
    return {each.cohort: each for each in fleet.lineage if each.state == "live"}


def test_each_cohort_gets_a_model_of_its_own_and_the_rest_keep_the_fleets(logs):
    fleet = cities(logs).finish()

    releases = live(fleet)
    numbers = [releases[each].release for each in ("city=oslo", "city=oslo", "city=lima", None)]
    assert list(fleet.serving().values()) == numbers and len(set(numbers)) == 3
    assert releases["city=lima"].metrics["accuracy"] > 0.95 > releases[None].metrics["accuracy"]
    assert releases["city=lima"].contributors == ["c"]
    assert fleet.devices["c"].model == read_model(fleet.aggregator.records, numbers[2])
    assert (fleet.status.release, fleet.status.round) == (numbers[3], 6)


def test_a_restart_at_any_point_of_the_turns_changes_nothing(logs):
    calm, fleet = cities(logs).finish(), cities(logs)
    fleet.until(lambda: fleet.core.run.cohorts.busy)
    while not fleet.core.done:
        fleet.wait(1.3)
        fleet.aggregator.start()
    assert [host.model for host in fleet.devices.values()] == [
        host.model for host in calm.devices.values()
    ]


def test_a_pin_keeps_the_cohorts_models_and_a_rollback_withdraws_them_for_good(logs):
    fleet = cities(logs).finish()
    before = fleet.serving()
    fleet.control(Pin())
    fleet.wait(60)
    assert fleet.serving() == before

    fleet.control(Rollback())
    fleet.wait(600)
    assert set(fleet.serving().values()) == {fleet.status.release} and list(live(fleet)) == [None]

    fleet.control(Rollback(before["c"]))
    fleet.wait(60)
    assert fleet.serving()["c"] == before["c"] and fleet.serving()["a"] == fleet.status.release


def test_a_cohort_that_has_gone_holds_nobody_up(logs):
    fleet = cities(logs)
    fleet.until(lambda: fleet.core.run.cohorts.busy)
    fleet.cut_off("c")
    assert set(live(fleet.finish())) == {None, "city=oslo"}
    assert "city=lima got no model" in fleet.status.notes[0]


def test_an_endless_job_makes_them_again_from_each_release(logs):
    fleet = cities(logs, "release.every=2", "release.rule=always", rounds=0)
    fleet.until(lambda: fleet.round == 20)
    assert sum(each.cohort == "city=lima" for each in fleet.lineage) >= 2
