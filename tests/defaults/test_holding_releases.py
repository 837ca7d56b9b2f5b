"""A rollback holds, and canaries serve a release before the rest of the fleet gets it."""

import pytest
from support.fleet import Fleet
from support.logs import make_job, write_fleet

from aggregator.controls import Approve, Rollback, Unpin
from aggregator.core import Edited
from covey.faults import Code, Fault
from edge_agent.jobs.work import ServingNews

EACH_ROUND_SHIPS = "release.every=1", "release.rule=always", "train.steps=3"


def served(fleet):
    return sorted(fleet.serving().values())


def test_a_rollback_holds_across_a_restart_and_an_edit_until_it_is_lifted(pump_logs):
    settings = *EACH_ROUND_SHIPS, "train.interval=50"
    fleet = Fleet(make_job(*settings, rounds=0), pump_logs)
    fleet.until(lambda: fleet.status.release == 2)
    reply = fleet.control(Rollback())
    fleet.wait(200)
    assert served(fleet) == [1, 1, 1] and "covey unpin" in reply.text
    fleet.aggregator.start()
    fleet.aggregator.feed(Edited(make_job(*settings, "data.stride=2", rounds=0)))
    fleet.wait(200)
    assert served(fleet) == [1, 1, 1] and fleet.round > 8
    assert fleet.status.pinned and "until `covey unpin`" in fleet.status.notes[0]
    fleet.control(Unpin())
    fleet.until(lambda: served(fleet) == [3, 3, 3])
    assert not any("unpin" in note for note in fleet.status.notes)


def test_a_first_release_that_is_withdrawn_from_its_canary_has_no_successor(pump_logs):
    job = make_job(*EACH_ROUND_SHIPS, "train.interval=50", "release.soak=20", rounds=0)
    fleet = Fleet(job, pump_logs)
    fleet.until(lambda: 1 in served(fleet))
    fleet.control(Rollback())
    fleet.wait(200)
    assert fleet.status.release is None and fleet.status.pinned


def test_turning_down_a_release_that_waits_for_approval_lets_the_next_one_ask(pump_logs):
    job = make_job(*EACH_ROUND_SHIPS, "train.interval=50", "release.approval=true", rounds=0)
    fleet = Fleet(job, pump_logs)
    fleet.wait(40)
    fleet.control(Rollback())
    fleet.wait(50)
    assert fleet.control(Approve()).text == "release 2 is rolling out"


@pytest.fixture
def working_fleet(pump_logs):
    """A day into a job with a round a day, as its second release reaches the canary."""
    fleet = Fleet(make_job(*EACH_ROUND_SHIPS, "train.interval=86400", rounds=2), pump_logs)
    fleet.until(lambda: 2 in served(fleet), seconds=90_000)
    [fleet.canary] = (name for name, release in fleet.serving().items() if release == 2)
    return fleet


def test_a_working_fleets_canary_serves_for_ten_minutes(working_fleet):
    working_fleet.wait(590)
    assert served(working_fleet) == [1, 1, 2] and working_fleet.status.rollout.soak_ends
    working_fleet.wait(20)
    assert served(working_fleet) == [2, 2, 2]


@pytest.mark.parametrize("mishap", ["went silent", "predictions of the canary"])
def test_a_canary_that_goes_bad_after_five_minutes_stops_the_release(working_fleet, mishap):
    fleet = working_fleet
    fleet.wait(300)
    if mishap == "went silent":
        fleet.cut_off(fleet.canary)
    else:
        fleet.devices[fleet.canary].feed(ServingNews(stopped=Fault(Code.SHORT_RECORDINGS)))
    fleet.wait(1000)
    assert served(fleet).count(1) >= 2 and fleet.status.release == 1
    assert mishap in fleet.lineage[-1].reason


def test_predictions_that_had_stopped_before_are_not_blamed_on_the_release(pump_logs):
    fleet = Fleet(make_job(*EACH_ROUND_SHIPS, "train.interval=500", rounds=2), pump_logs)
    fleet.until(lambda: served(fleet) == [1, 1, 1])
    for host in fleet.devices.values():
        host.feed(ServingNews(stopped=Fault(Code.SHORT_RECORDINGS)))
    assert fleet.finish().status.release == 2


def test_lowering_the_soak_ends_the_one_that_is_under_way(working_fleet):
    settings = *EACH_ROUND_SHIPS, "train.interval=86400", "release.soak=0"
    working_fleet.wait(10)
    working_fleet.aggregator.feed(Edited(make_job(*settings, rounds=2)))
    working_fleet.wait(10)
    assert served(working_fleet) == [2, 2, 2]


def test_a_first_try_waits_only_seconds_even_when_it_is_taken_up_again_next_day(tmp_path):
    fleet = Fleet(make_job("release.rule=always"), write_fleet(tmp_path, rows=60))
    fleet.finish(seconds=20).wait(86_400)
    fleet.aggregator.feed(Edited(make_job("release.rule=always", rounds=8)))
    assert fleet.finish(seconds=20).status.release == 2
