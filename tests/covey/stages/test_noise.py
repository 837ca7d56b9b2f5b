import os
import random

import numpy as np
import pytest
from scipy import stats
from support.logs import make_job

from aggregator.core import Aggregator
from covey.device_settings import pack_settings, unpack_settings
from covey.errors import InputError
from covey.privacy.budget import gaussian
from covey.state.records import MemoryStore

MASKS, NOISE = "privacy.secure_aggregation=true", "privacy.epsilon=8"


def test_noise_is_standard_normal_and_independent():
    noise = gaussian(random.Random(0).randbytes, 200_000)
    assert stats.kstest(noise, "norm").pvalue > 0.01
    assert noise.std() == pytest.approx(1, abs=0.005) and 4 < np.abs(noise).max() < 6
    assert abs(np.corrcoef(noise[1:], noise[:-1])[0, 1]) < 0.01


def test_a_real_aggregator_draws_from_the_operating_system():
    core = Aggregator(make_job(NOISE), b"k" * 32, MemoryStore(), 0)
    assert core.run.polls.stages._setup.entropy is os.urandom


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        *(
            ((switch, setting), reason)
            for switch in (MASKS, NOISE)
            for setting, reason in (
                ("aggregate.rule=median", "compare single updates"),
                ("upload.bytes=10000", "raw windows"),
                ("aggregate.mode=async", "chosen beforehand"),
                ("cohorts.tag=city", "a cohort's model"),
                ('privacy.classes=["a", "a"]', "two names"),
                ("privacy.normalisation={flow=[1, 0]}", "not above 0"),
                ("privacy.normalisation={flo=[1, 1]}", "neither a channel"),
            )
        ),
        ((MASKS, "train.devices_per_round=2"), "needs 3 updates"),
        ((MASKS, "train.quorum=0.5"), "built to lose"),
        ((MASKS, "privacy.corrupt=0.4", "train.devices_per_round=5000"), "200 neighbours"),
        ((MASKS, "privacy.clip=1"), "does nothing without privacy.epsilon"),
        ((NOISE, "privacy.min_group=5"), "does nothing without privacy.secure"),
        ((NOISE, "train.rounds=0"), "need an end"),
        ((NOISE, "train.quorum=0.9"), "own way of choosing"),
        ((NOISE, "train.selection=fair"), "own way of choosing"),
        ((NOISE, "train.method=scaffold"), "SCAFFOLD"),
        ((NOISE, "model.class_weights=balanced"), "class counts"),
    ],
)
def test_what_would_break_a_guarantee_is_refused_with_the_reason(settings, reason):
    with pytest.raises(InputError, match=reason):
        make_job(*settings)


def test_a_device_is_told_the_whole_of_the_privacy_settings():
    job = make_job(MASKS, "privacy.dropouts=0.5", "train.quorum=0.5", "privacy.min_group=40")
    assert unpack_settings(pack_settings(job)).job.privacy == job.privacy
