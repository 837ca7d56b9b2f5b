"""Whole fleets under noise, in virtual time."""

import itertools
import math

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from opacus.accountants import PRVAccountant
from support.fleet import Fleet
from support.logs import make_job, write_fleet

from aggregator.controls import Stats
from aggregator.core import Edited
from aggregator.monitoring.lineage import read_model
from aggregator.monitoring.privacy import read_privacy
from covey.codec import from_bytes
from covey.events import Save
from covey.predictor import Predictor
from covey.privacy.accounting import whole_precision
from covey.privacy.ledger import LEDGER, Ledger, read_ledger
from covey.wire.answers import Update
from covey.wire.instructions import Train
from covey.wire.messages import Order, Report

MASKS = "privacy.secure_aggregation=true"
GIVEN = (
    'privacy.classes=["idle", "run", "stall"]',
    "privacy.normalisation={flow=[12, 2], heat=[307, 14]}",
)
QUICK = "train.steps=3", "release.stages=[]"


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return write_fleet(tmp_path_factory.mktemp("sixty"), devices=60, rows=48)


def some(logs, job):
    fleet = Fleet(job)
    for folder in sorted(logs.iterdir())[: job.train.min_devices]:
        fleet.add(folder.name, folder)
    return fleet


def rounds_of(fleet):
    instructions = (order.instruction for order in fleet.sent(Order))
    return {each.round: each for each in instructions if isinstance(each, Train)}


@pytest.fixture(scope="module")
def sampled(logs, tmp_path_factory):
    """The job gives nothing away, and one device has a class of its own."""
    settings = "privacy.epsilon=12", "train.devices_per_round=15", "release.every=6"
    fleet = Fleet(make_job(*settings, *QUICK, rounds=12, devices=61), logs)
    rare = write_fleet(tmp_path_factory.mktemp("rare"), 1, labels=("idle", "run", "seizure"))
    fleet.add("rare", rare)
    return fleet.finish()


def test_epsilon_agrees_with_opacus(sampled):
    ledger, status = (
        read_ledger(sampled.aggregator.records),
        read_privacy(sampled.aggregator.records),
    )
    privacy = sampled.core.run.settings.job.privacy
    whole = whole_precision(privacy.epsilon, privacy.delta)
    accountant = PRVAccountant()
    accountant.history = [
        ((0.04 * whole) ** -0.5, 1.0, 1),  # The class names.
        ((0.02 * whole) ** -0.5, 1.0, 5),  # The normalisation.
        (ledger.calibration.gate_precision**-0.5, 1.0, len(sampled.lineage)),
        (status.noise_multiplier, 15 / 61, len(rounds_of(sampled))),
    ]
    with np.errstate(divide="ignore"):
        theirs = accountant.get_epsilon(0.95e-5, eps_error=0.02)
    assert status.spent == pytest.approx(theirs, abs=0.04)
    assert 11.5 < status.spent <= 12


def test_the_profile_is_found_through_the_noise_and_a_lone_class_is_not(sampled):
    profile = sampled.core.run.revisions.first.profile
    assert profile.classes == ("idle", "run", "stall") and profile.class_counts == (1, 1, 1)
    assert profile.mean[0] == pytest.approx(12, abs=1.5) and 1 < profile.scale[0] < 4
    assert not profile.stillest


def test_each_release_says_what_had_been_spent(sampled):
    records = sampled.aggregator.records
    numbers = [each.release for each in sampled.lineage if each.release]
    stated = [Predictor(read_model(records, number)).metadata for number in numbers]
    assert {each["covey.delta"] for each in stated} == {"1e-05"}
    spent = [float(each["covey.epsilon"]) for each in stated]
    assert spent == sorted(set(spent)) and 5 < spent[0] <= spent[-1] <= 12
    if sampled.lineage[-1].release:
        assert 0 <= spent[-1] - read_privacy(records).spent < 1e-3


def test_each_device_is_chosen_by_its_own_coin_and_clips_what_it_sends(sampled):
    codec, rounds = (
        sampled.core.run.revisions.codec,
        {t.id: t for t in rounds_of(sampled).values()},
    )
    sizes = dict.fromkeys(rounds, 0)
    for name in sampled.devices:
        reports = sampled.sent(Report, name)
        for update in {r.answer for r in reports if isinstance(r.answer, Update)}:
            sizes[update.id] += 1
            assert (
                np.linalg.norm(codec.decode(update.payload)) <= rounds[update.id].bound * 1.000001
            )
    assert np.mean([*sizes.values()]) == pytest.approx(15, abs=3)
    assert 1.5 < np.std([*sizes.values()]) < 6
    assert len({each.bound for each in rounds.values()}) > 6


@pytest.mark.parametrize("masks", [(), (MASKS,)])
def test_the_noise_on_every_weight_has_the_stated_scale(masks, logs):
    """With a rate too small to move any weight, the merged update is all noise."""
    settings = (
        "privacy.epsilon=4",
        "privacy.clip=0.5",
        "aggregate.momentum=0",
        "optimiser.rate=1e-12",
    )
    job = make_job(*settings, *masks, *GIVEN, *QUICK, rounds=2, devices=4, architecture="mlp")
    fleet = some(logs, job)
    fleet.until(lambda: fleet.round == 1)
    first = from_bytes(fleet.aggregator.store.rows["algorithm/velocity"])
    fleet.cut_off("pump-0")  # The denominator stays as it was.
    fleet.until(lambda: fleet.round == 2)
    second = from_bytes(fleet.aggregator.store.rows["algorithm/velocity"])

    stated = read_privacy(fleet.aggregator.records).noise_multiplier * 0.5 / 4
    for noise in (first, second):
        assert noise.all() and noise.std() == pytest.approx(
            stated, rel=3 / math.sqrt(2 * len(noise))
        )
    assert abs(np.corrcoef(first, second)[0, 1]) < 4 / math.sqrt(len(first))
    assert "devices in every round" in " ".join(fleet.status.notes)


def test_under_masks_devices_take_turns_and_no_credit_is_taken_for_sampling(logs):
    settings = MASKS, "privacy.epsilon=30", "train.devices_per_round=4", "release.rule=always"
    fleet = some(logs, make_job(*settings, *GIVEN, *QUICK, rounds=6, devices=12)).finish()
    status, accountant = read_privacy(fleet.aggregator.records), PRVAccountant()
    assert [each.updates["merged"] for each in fleet.status.devices] == [2] * 12
    accountant.history = [(status.noise_multiplier, 1.0, 2)]
    with np.errstate(divide="ignore"):
        assert accountant.get_epsilon(1e-5, eps_error=0.02) == pytest.approx(30, abs=0.05)
    assert status.sampling == 1 and 29.9 < status.spent <= 30


def test_both_settings_need_only_the_classes_from_the_job(logs):
    settings = MASKS, "privacy.epsilon=60", "privacy.dropouts=0", GIVEN[0]
    fleet = some(logs, make_job(*settings, *QUICK, rounds=2, devices=20)).finish()
    assert fleet.core.run.revisions.first.profile.classes == ("idle", "run", "stall")
    assert fleet.status.release == 1 and not any(r.summary for r in fleet.sent(Report))
    assert read_ledger(fleet.aggregator.records).gates == 1


def test_the_weights_never_move_in_a_commit_that_does_not_spend(logs):
    fleet = some(logs, make_job("privacy.epsilon=8", *GIVEN, *QUICK, rounds=5, devices=3))
    apply, spent = fleet.aggregator.apply, []

    def watching(effect):
        if isinstance(effect, Save) and effect.writes.get("algorithm/velocity"):
            spent.append(msgspec.msgpack.decode(effect.writes[LEDGER], type=Ledger).spent)
        apply(effect)

    fleet.aggregator.apply = watching
    while not fleet.core.done:
        fleet.wait(0.7)
        fleet.aggregator.start()
    assert len(spent) == 5 and all(a < b <= 8 for a, b in itertools.pairwise(spent))


def test_training_stops_when_the_budget_runs_out_whatever_the_job_then_says(logs):
    job = make_job("privacy.epsilon=8", *GIVEN, *QUICK, rounds=3, devices=3)
    fleet = some(logs, job)
    fleet.until(lambda: fleet.round == 1)
    fleet.aggregator.job = replace(job, train=replace(job.train, rounds=50))
    fleet.aggregator.feed(Edited(fleet.aggregator.job))
    fleet.finish().aggregator.start()
    fleet.wait(100)
    assert fleet.round == 3 and "budget runs out after 3 rounds" in " ".join(fleet.status.notes)
    assert "outside the budget" in fleet.control(Stats("q", "heat", None, (), 9, None, 9)).text


def test_a_round_that_chooses_nobody_is_still_noised_and_counted(logs):
    settings = "privacy.epsilon=8", "train.devices_per_round=1"
    fleet = some(logs, make_job(*settings, *GIVEN, *QUICK, rounds=12, devices=6)).finish()
    assert "merged 0 of 0" in " ".join(fleet.notices)
    assert read_ledger(fleet.aggregator.records).turns == fleet.round == 12


def test_a_fleet_too_small_to_name_its_classes_is_told_so_and_spends_nothing(logs):
    fleet = some(logs, make_job("privacy.epsilon=8"))
    fleet.wait(60)
    assert (
        "privacy.classes and privacy.normalisation" in fleet.status.waiting
        and "takes about" in fleet.status.waiting
    )
    assert read_privacy(fleet.aggregator.records).spent == 0


def test_an_anomaly_threshold_is_inside_the_budget(logs):
    job = make_job(
        "model.task=anomaly", "privacy.epsilon=30", *QUICK, devices=60, architecture="pca", rounds=2
    )
    job = replace(
        job, data=replace(job.data, target=None), release=replace(job.release, rule="always")
    )
    fleet = some(logs, job).finish()
    threshold = float(Predictor(read_model(fleet.aggregator.records)).metadata["covey.threshold"])
    assert 1 < threshold / fleet.lineage[-1].metrics["loss"] < 20
    assert read_ledger(fleet.aggregator.records).gates == 1
