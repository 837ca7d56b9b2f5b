import random

import pytest

from covey.wire import cost
from covey.wire.keepalive import Keepalive

MONTH = cost.SECONDS_A_MONTH


def month_behind(idle_limit, loss=0.0):
    """The share of the time that the link is deaf, the bytes billed, and what was learned."""
    keepalive, chance, now, deaf, billed = Keepalive(300), random.Random(0), 0.0, 0.0, 0
    while now < MONTH:
        gap = keepalive.interval(now) + 0.4
        now, billed = now + gap, billed + cost.PING.billed
        if gap > idle_limit(now) or chance.random() < loss:
            now, deaf = now + 60, deaf + 60 + max(0, gap - idle_limit(now))
            keepalive.on_lost(gap, now)
            billed += cost.billed_call()
        else:
            keepalive.on_heard(gap)
    return deaf / MONTH, billed, keepalive.limit


@pytest.mark.parametrize(("idle_limit", "found"), [(15, 10), (30, 25), (60, 55), (240, 230)])
def test_it_settles_just_under_the_paths_limit(idle_limit, found):
    deaf, billed, limit = month_behind(lambda _: idle_limit)
    assert limit == found and deaf < 0.003
    assert billed < 1.1 * cost.PING.billed * MONTH / found


def test_a_sound_path_costs_what_the_job_says():
    deaf, billed, limit = month_behind(lambda _: 1e9)
    assert (deaf, limit) == (0, 0) and billed < 1.001 * cost.PING.billed * MONTH / 300


def test_chance_losses_do_not_wind_it_down():
    _, billed, limit = month_behind(lambda _: 1e9, loss=0.02)
    unavoidable = (cost.PING.billed + 0.02 * cost.billed_call()) * MONTH / 300
    assert limit == 0 and billed < 1.1 * unavoidable


def test_it_follows_a_device_from_one_path_to_another():
    assert month_behind(lambda now: 60 if now < MONTH / 2 else 1e9)[2] == 0
    deaf, _, limit = month_behind(lambda now: 1e9 if now < MONTH / 2 else 60)
    assert limit == 55 and deaf < 0.003
