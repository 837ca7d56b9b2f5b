import re

import pytest
from support.fleet import Fleet
from support.logs import make_job, write_fleet

from covey.stages.allowance import EXCHANGE_BYTES, Outlook, allowance
from covey.wire import cost
from covey.wire.answers import Update
from covey.wire.instructions import Train
from covey.wire.messages import Order, Report

WIDE = "model.options.width=128"


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return write_fleet(tmp_path_factory.mktemp("pumps"), devices=5, rows=80)


def run(logs, *settings, rounds=12):
    settings = (WIDE, "train.steps=1", "release.every=4", *settings)
    return Fleet(make_job(*settings, rounds=rounds, devices=5, architecture="mlp"), logs).finish()


@pytest.fixture(scope="module")
def usual(logs):
    return run(logs, "compression.ratio=30")


def outlook(weights=30_000, chosen=20):
    return Outlook(4 * weights, 0, chosen, 20, spent=20_000, dense=0, owed=80_000)


def test_a_stated_ratio_is_reached_with_little_to_spare(usual):
    assert 30 <= usual.status.traffic.ratio < 30 * 1.06
    assert not usual.status.notes


@pytest.mark.parametrize(("ratio", "chosen"), [(4, 5), (2, 1), (10, 1), (20, 2)])
def test_it_is_reached_in_chunks_and_when_few_are_chosen(logs, ratio, chosen):
    fleet = run(logs, f"compression.ratio={ratio}", f"train.devices_per_round={chosen}")

    assert ratio <= fleet.status.traffic.ratio < ratio * 1.15


@pytest.mark.parametrize("chosen", [5, 1])
def test_an_impossible_ratio_is_named_before_round_1_with_one_that_is_reached(logs, chosen):
    fleet = run(logs, "compression.ratio=5000", f"train.devices_per_round={chosen}")

    first = next(text for text in fleet.notices if "ratio" in text or text.startswith("round"))
    possible = float(re.search(r"5000 is out of reach: .* leave about ([\d.]+) at most", first)[1])
    assert possible <= fleet.status.traffic.ratio < possible * 1.25


def test_the_forecast_of_an_exchange_matches_the_wire(usual):
    overheads = {Order: [], Report: []}
    for each in usual.world.wire:
        size = cost.publish_bytes(each.topic, len(each.payload)) + cost.PUBACK_BYTES
        match usual.world.read(each):
            case Order(instruction=Train(), paths=[path], revision=None, release=None):
                overheads[Order].append(size - len(path.data))
            case Report(answer=Update() as update):
                overheads[Report].append(size - len(update.payload))

    means = [sum(sizes) / len(sizes) for sizes in overheads.values()]
    assert sum(means) == pytest.approx(EXCHANGE_BYTES, abs=12)


def test_no_update_is_sent_twice_on_a_sound_link(usual):
    assert sum(isinstance(each.answer, Update) for each in usual.sent(Report)) == 5 * 12


def test_dense_is_one_model_each_way_in_each_round_and_the_last_release(usual):
    assert (
        usual.status.traffic.dense
        == 5 * (2 * 12 + 1) * usual.core.run.revisions.codec.lossless_bytes
    )


def test_a_ratio_of_1_is_lossless():
    sizes = allowance(make_job("compression.ratio=1"), outlook(chosen=2))

    assert (sizes.update, sizes.step) == (120_000, 120_000)


def test_the_default_is_high_but_less_for_a_small_model_or_a_short_job():
    usual = allowance(make_job(rounds=60), outlook())
    short = allowance(make_job(rounds=10), outlook())
    small = allowance(make_job(rounds=60), outlook(weights=3000))
    tiny = allowance(make_job(rounds=60), outlook(weights=50))

    assert usual.ratio > 100 > 2 * max(short.ratio, small.ratio)
    assert (tiny.update, tiny.step) == (200, 200)


def test_an_expert_sets_one_size_and_the_other_makes_up_the_ratio():
    job = make_job("compression.ratio=100", "compression.update_bytes=1500", rounds=60)

    sizes = allowance(job, outlook())

    assert sizes.update == 1500 and sizes.ratio == pytest.approx(100, 0.01)


@pytest.mark.parametrize(("schedule", "share"), [("cosine", 0.3 / 1.7), ("constant", 1)])
def test_payloads_shrink_only_if_the_learning_rate_does(schedule, share):
    job = make_job(f'optimiser.schedule="{schedule}"', rounds=60)

    first, last = (allowance(job, Outlook(4 * 10**6, done, 9, 9, 0, 0, 0)) for done in (0, 59))

    assert last.step / first.step == pytest.approx(share, 0.01)


def test_waste_never_starves_the_rounds():
    job = make_job("compression.ratio=100", rounds=60)
    first = allowance(job, outlook())
    wasted = Outlook(120_000, 30, 20, 20, spent=10**9, dense=10**8, owed=0)

    assert allowance(job, wasted, first).step == first.step // 10


def test_dense_never_counts_a_model_that_is_held_or_that_never_arrived(logs):
    settings = "release.every=10", "train.interval=60", "train.quorum=0.8", "train.steps=1"
    fleet = Fleet(make_job(*settings, rounds=30, devices=5), logs)
    fleet.until(lambda: fleet.round == 1)
    fleet.cut_off("pump-0")
    fleet.finish()

    devices, size = fleet.status.devices, fleet.core.run.revisions.codec.lossless_bytes
    models = [each.traffic.dense / size - each.updates["merged"] for each in devices]
    assert models == [1, 31, 31, 31, 31]


def test_a_goal_that_the_idle_link_rules_out_is_announced(logs):
    fleet = Fleet(
        make_job(WIDE, "compression.ratio=30", "train.interval=864000", architecture="mlp"), logs
    )
    fleet.until(lambda: fleet.core.run.rounds.open)

    assert "out of reach" in fleet.status.notes[0]
