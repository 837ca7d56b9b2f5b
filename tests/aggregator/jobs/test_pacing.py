import pytest
from support.fleet import Fleet
from support.logs import make_job, write_fleet

from aggregator.jobs.journal import read_rounds


@pytest.fixture(scope="module")
def six(tmp_path_factory):
    return write_fleet(tmp_path_factory.mktemp("six"), 6, rows=60)


def uneven(logs, *settings, rounds=12):
    fleet = Fleet(make_job(*settings, rounds=rounds, devices=6), logs)
    fleet.until(lambda: fleet.core.run.revisions.first)
    for index, host in enumerate(fleet.devices.values()):
        host.work_seconds = 20 if index == 5 else 2 + index / 2
    began = fleet.world.now
    fleet.until(lambda: fleet.round == rounds)
    return fleet, fleet.world.now - began


def merged(fleet):
    return [each.updates["merged"] for each in fleet.status.devices]


def test_async_waits_for_nobody_yet_merges_the_slow_device(six):
    fleet, seconds = uneven(six, "aggregate.mode=async", "release.every=100", rounds=40)

    assert seconds < 40 * 2
    assert sum(merged(fleet)) == 40 * 2
    assert 1 <= merged(fleet)[5] < merged(fleet)[0] / 4
    assert fleet.finish().status.release == 1
    assert not fleet.core.run.polls.by_address and not fleet.aggregator.records.names("answer/")


def test_async_keeps_to_its_concurrency(six):
    job = make_job("aggregate.mode=async", "train.devices_per_round=4", rounds=20, devices=6)
    fleet, busiest = Fleet(job, six), [0]

    def done():
        polls = fleet.core.run.rounds.open
        busiest[0] = max(busiest[0], sum(len(poll.chosen) for poll in polls))
        return fleet.core.done

    fleet.until(done)
    assert busiest == [4] and min(merged(fleet)) > 0


def test_async_goes_on_when_a_device_vanishes_and_takes_it_back(six):
    fleet = Fleet(make_job("aggregate.mode=async", "train.deadline=20", rounds=0, devices=6), six)
    fleet.until(lambda: fleet.round == 3)
    fleet.cut_off("pump-0")
    fleet.until(lambda: fleet.device("pump-0").state == "offline")
    before, round = merged(fleet)[0], fleet.round
    assert round > 10

    fleet.cut_off()
    address = fleet.address("pump-0")
    fleet.until(lambda: fleet.core.run.participants[address].record.merged > before)


def test_over_selection_leaves_slow_devices_out_unless_selection_is_fair(six):
    settings = "train.devices_per_round=3", "train.quorum=0.6", "release.every=100"
    at_random, _ = uneven(six, *settings, rounds=30)
    fair, _ = uneven(six, *settings, "train.selection=fair", rounds=30)

    assert merged(fair)[4] > merged(at_random)[4]
    assert max(merged(fair)[:5]) - min(merged(fair)[:5]) <= 3


def test_fair_selection_takes_turns(six):
    job = make_job("train.devices_per_round=2", "train.selection=fair", rounds=9, devices=6)
    fleet = Fleet(job, six).finish()
    assert merged(fleet) == [3] * 6


def test_a_robust_rule_never_merges_a_lone_late_update(six):
    settings = "aggregate.mode=async", "aggregate.rule=median", "train.interval=60"
    fleet, _ = uneven(six, *settings, "release.every=100", rounds=4)
    assert min(each.merged for each in read_rounds(fleet.aggregator.records)) >= 3
