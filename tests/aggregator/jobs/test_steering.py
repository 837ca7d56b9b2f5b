"""An operator's request means the release that it names."""

import pytest
from support.fleet import Fleet
from support.logs import make_job

from aggregator.audit import read_audit
from aggregator.controls import Approve, Pin, Rollback, Unpin


def hold(fleet, release):
    fleet.until(
        lambda: (it := fleet.status.rollout) and (it.release, it.phase) == (release, "held")
    )


@pytest.fixture
def fleet(pump_logs):
    """Release 1 is live, and 2 is held."""
    settings = "release.every=1", "release.rule=always", "release.approval=true", "release.soak=5"
    fleet = Fleet(make_job(*settings, "train.interval=20", rounds=0), pump_logs)
    hold(fleet, 1)
    fleet.control(Approve(1))
    hold(fleet, 2)
    return fleet


def test_a_stale_request_changes_nothing(fleet):
    before = fleet.lineage

    for stale in (Approve(1), Pin(live=2), Unpin(live=2), Rollback(live=2), Rollback(shipping=1)):
        assert fleet.control(stale).fix.startswith("Nothing was changed")

    assert fleet.lineage == before and not fleet.status.pinned


@pytest.mark.parametrize("control", [Pin(2), Rollback(2)])
@pytest.mark.parametrize("turned_down", [False, True])
def test_a_release_that_never_ran_goes_through_its_canaries(fleet, control, turned_down):
    if turned_down:
        fleet.control(Rollback(1, live=1, shipping=2))
        assert read_audit(fleet.aggregator.records)[-1].result == "release 2 is turned down"
        hold(fleet, 3)

    fleet.control(control)

    fleet.until(lambda: 2 in fleet.serving().values())
    fleet.aggregator.start()
    fleet.wait(2)
    assert sorted(fleet.serving().values()) == [1, 1, 2] and fleet.status.release == 1
    fleet.wait(300)
    assert fleet.status.serving == {2: 3} and fleet.status.pinned
