import math
import random
from collections import Counter

import pytest
from aggregator.context import Context
from aggregator.rounds import pacing
from support.logs import make_job

from aggregator.fleet.roster import Device
from covey.state.records import MemoryStore, Records


def fleet_of(names, *settings):
    context = Context(make_job(*settings), bytes(32), Records(MemoryStore()), 0.0)
    for index, name in enumerate(names):
        context.roster.add(Device(f"address-{index}", name, b"", windows=(5, 1)))
    return context


def release_of(device):
    return device.release or None


@pytest.mark.parametrize("selection", ["random", "fair"])
def test_the_census_agrees_with_a_walk_whatever_devices_and_the_clock_do(selection):
    chance = random.Random(0)
    names = [f"d{each}" for each in chance.sample(range(1000), 30)]
    context = fleet_of(names, f"train.selection={selection}", "cohorts.tag=city")
    devices = list(context.roster.devices.values())
    for _ in range(500):
        device, context.now = chance.choice(devices), context.now + chance.random() * 10
        device.back_at = chance.choice([None, None, math.inf, context.now + chance.random() * 200])
        device.silent, device.release = chance.random() < 0.2, chance.randrange(3)
        device.tags, device.last_chance = {"city": chance.choice("ab")}, chance.randrange(4)
        context.roster.changed(device)

        cohort, busy = chance.choice(["", "city=a"]), chance.sample(devices, 8)
        free = context.workers(cohort=cohort).without(each.address for each in busy)
        by = context.now + context.patience
        walked = [d for d in context.members(cohort) if d.can_work(by) and d not in busy]
        assert list(free) == sorted(
            walked, key=lambda d: (d.last_chance * (selection == "fair"), d.name)
        )
        assert context.census.tally(release_of) == Counter(d.release for d in devices if d.release)


@pytest.mark.parametrize("selection", ["random", "fair"])
def test_the_choice_depends_on_names_and_not_on_keys_or_arrival(selection):
    def chosen(names):
        context = fleet_of(names, f"train.selection={selection}")
        addresses = pacing.choose(context, context.workers(), 5, "round 1")
        return [context.roster.devices[address].name for address in addresses]

    names = [f"d{each:02}" for each in range(40)]
    assert chosen(names) == chosen(names[::-1]) != names[:5]


def test_choosing_again_looks_only_at_the_devices_that_changed():
    context, looked_at = fleet_of(map(str, range(1000))), []

    def test(device, by):
        looked_at.append(device.name)
        return not device.silent

    context.census.group(test)
    looked_at.clear()
    context.roster.by_name["7"].silent = True
    context.roster.changed(context.roster.by_name["7"])
    assert len(context.census.group(test)) == 999 and looked_at == ["7"]
