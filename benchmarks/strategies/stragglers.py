"""Virtual time until the broadcast copy first reaches the target accuracy.

A round's training takes 6 to 60 s, by device. One time in ten a device loses power in the middle
of it, and is back two minutes later. All devices may work at once, in every setting.
"""

import math
import random
from collections.abc import Iterator

import numpy as np

from benchmarks.strategies.harness import Harness, ResultRow, VirtualFleet, hapt_job, shown
from edge_agent.jobs.work import Fit
from simulations.virtual import DeviceHost

TARGET = 0.9
DROP_OUT, AWAY_SECONDS = 0.1, 120
SETTINGS = [
    (),
    ("train.quorum=0.5", "train.deadline=15"),
    ("aggregate.mode=async",),
]


def _make_unreliable(host: DeviceHost, seconds: float, chance: random.Random) -> None:
    apply, feed, world, off = host.apply, host.feed, host.world, []

    def lose_power() -> None:
        off.append(True)
        host.subscribe(None)
        world.after(AWAY_SECONDS, lambda: (off.clear(), host.start()))

    def work(effect) -> None:
        host.work_seconds = seconds if isinstance(effect, Fit) else 0.5
        if isinstance(effect, Fit) and chance.random() < DROP_OUT:
            world.after(seconds * chance.random(), lose_power)
        else:
            apply(effect)

    host.apply, host.feed = work, lambda event: None if off else feed(event)


def time_to_target(harness: Harness, seed: int, *settings: str) -> float:
    devices, chance = harness.devices(seed), random.Random(seed)
    fleet = VirtualFleet(hapt_job(seed, len(devices), "release.every=1000", *settings), devices)
    speeds = chance.sample(np.geomspace(6, 60, len(devices)).tolist(), len(devices))
    for host, seconds in zip(fleet.hosts.values(), speeds, strict=True):
        _make_unreliable(host, seconds, random.Random(chance.random()))
    fleet.until(lambda: fleet.core.run.revisions.first)
    began, progress = fleet.world.now, fleet.core.run.rounds.progress
    # Every setting is scored as often, so none gets more draws at a lucky crossing.
    for round in np.linspace(0, fleet.job.train.rounds, 61)[1:]:
        fleet.until(lambda round=round: progress.round >= round)
        if harness.accuracy(fleet.newest(), seed) >= TARGET:
            return fleet.world.now - began
    return math.inf


def EXPERIMENT(harness: Harness) -> Iterator[ResultRow]:
    for index, settings in enumerate(SETTINGS):
        title = "" if index else f"Slow and dropping out: time to {TARGET:.0%}"
        yield ResultRow(
            title, shown(settings), harness.each_seed(time_to_target, *settings), "{:.0f} s"
        )
