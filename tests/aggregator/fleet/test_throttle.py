from collections import Counter

import pytest
from support.fleet import Fleet
from support.logs import make_job, write_fleet

from aggregator.fleet import presence
from aggregator.fleet.throttle import Backlog
from covey.events import Connected, Received, Tick
from covey.wire.messages import Order


@pytest.fixture(scope="module")
def twelve(tmp_path_factory):
    return write_fleet(tmp_path_factory.mktemp("twelve"), 12, rows=60)


@pytest.fixture
def two_at_a_time(monkeypatch):
    monkeypatch.setattr(presence, "_ORDERS_OUT", 2)
    monkeypatch.setattr(presence, "_PINGS_OUT", 2)


def bursts(fleet, wanted):
    """From now on, counts such orders by the moment at which they are sent."""
    sent, delays = Counter(), fleet.world.delays

    def counting(message):
        order = fleet.world.read(message)
        sent[fleet.world.now] += isinstance(order, Order) and bool(wanted(order))
        return delays(message)

    fleet.world.delays = counting
    return sent


def test_orders_go_out_a_few_at_a_time_and_the_wait_counts_against_nobody(twelve, two_at_a_time):
    # Telling all twelve takes longer than the deadline.
    job = make_job("train.deadline=2", "release.stages=[0.9]", "release.rule=always", devices=12)
    fleet = Fleet(job, twelve)
    sent = bursts(fleet, lambda order: order.instruction or order.release)
    fleet.finish()

    assert max(sent.values()) == 2
    assert [each.updates["merged"] for each in fleet.status.devices] == [4] * 12
    assert set(fleet.serving().values()) == {1}


def test_a_roll_call_pings_everyone_but_a_few_at_a_time(twelve, two_at_a_time):
    fleet = Fleet(make_job(rounds=1, devices=12), twelve).finish()
    sent = bursts(fleet, lambda order: order.ask)
    fleet.aggregator.feed(Connected())
    fleet.wait(5)
    assert (max(sent.values()), sent.total()) == (2, 12)


def test_an_aggregator_that_is_behind_sends_no_more_until_its_shell_ticks(twelve, two_at_a_time):
    fleet = Fleet(make_job(rounds=1, devices=12), twelve)
    fleet.until(lambda: fleet.core.run.rounds.open)
    sent = bursts(fleet, lambda order: order.instruction)
    fleet.world.now += 3
    fleet.aggregator.feed(Received("garbage", b""))
    assert sent.total() == 0
    fleet.aggregator.feed(Tick())
    assert sent.total() == 2


def test_purposes_take_turns():
    backlog = Backlog()
    backlog.add("release", "abcd")
    backlog.add("round", "xyx")
    assert "".join(backlog.pop() for _ in range(6)) == "axbycd" and not backlog
