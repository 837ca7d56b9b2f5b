import math
import random
from collections import Counter

import pytest
from support.logs import make_job

from aggregator.fleet.hosted import Timing
from aggregator.fleet.roster import Device, Roster
from aggregator.jobs.participants import Participants
from aggregator.jobs.records import Reported
from aggregator.jobs.settings import JobSettings
from covey.events import Clock
from covey.operator_log import OperatorLog
from covey.state.records import MemoryStore, Records


def fleet_of(names, job, clock=None):
    records = Records(MemoryStore())
    roster, settings = Roster("fleet", records, None), JobSettings(0, job, records)
    fleet = Participants(roster, settings, records, clock or Clock(0.0), OperatorLog(records))
    for index, name in enumerate(names):
        roster.add(device := Device(f"address-{index}", name, b""))
        fleet.add(device)
        fleet.on_report(device.address, Reported(windows=(5, 1)), 0)
    return fleet


def release_of(participant):
    return participant.reported.release or None


@pytest.mark.parametrize("most_moves", [1, 1000])
@pytest.mark.parametrize("selection", ["random", "fair"])
def test_the_index_agrees_with_a_walk_whatever_devices_and_the_clock_do(
    selection, most_moves, monkeypatch
):
    monkeypatch.setattr("aggregator.jobs.index._MOST_MOVES", most_moves)
    chance, clock = random.Random(0), Clock(0.0)
    job = make_job(f"train.selection={selection}", "cohorts.tag=city")
    fleet = fleet_of([f"d{each}" for each in chance.sample(range(1000), 30)], job, clock)
    everyone, patience = fleet.members(), Timing(job.train.deadline, job.link).patience
    for _ in range(500):
        device, clock.now = chance.choice(everyone).device, clock.now + chance.random() * 10
        device.back_at = chance.choice([None, None, math.inf, clock.now + chance.random() * 200])
        device.silent, device.tags = chance.random() < 0.2, {"city": chance.choice("ab")}
        fleet.on_report(device.address, Reported(release=chance.randrange(3), windows=(5, 1)), 0)
        fleet.had_turn([device.address], chance.randrange(4))

        cohort, busy = chance.choice(["", "city=a"]), chance.sample(everyone, 8)
        free = fleet.trainers(cohort).without(each.address for each in busy)
        by = clock.now + patience
        walked = [p for p in fleet.members(cohort) if p.can_train(by) and p not in busy]
        assert list(free) == sorted(
            walked, key=lambda p: (p.record.last_chance * (selection == "fair"), p.name)
        )
        assert fleet.index.tally(release_of) == Counter(filter(None, map(release_of, everyone)))


@pytest.mark.parametrize("selection", ["random", "fair"])
def test_the_choice_depends_on_names_and_not_on_keys_or_arrival(selection):
    def chosen(names):
        fleet = fleet_of(names, make_job(f"train.selection={selection}"))
        return [fleet[address].name for address in fleet.choose(fleet.trainers(), 5, "round 1")]

    names = [f"d{each:02}" for each in range(40)]
    assert chosen(names) == chosen(names[::-1]) != names[:5]


def test_choosing_again_looks_only_at_the_devices_that_changed():
    fleet, looked_at = fleet_of(map(str, range(1000)), make_job()), []

    def test(participant, by):
        looked_at.append(participant.name)
        return not participant.device.silent

    fleet.index.group(test)
    looked_at.clear()
    fleet["address-7"].device.silent = True
    fleet.index.touch("address-7")
    assert len(fleet.index.group(test)) == 999 and looked_at == ["7"]
