import numpy as np
import pytest
from support.logs import make_job

from covey.algorithms.training import augmented, balanced
from covey.job.train import Augment
from covey.profile import Profile

CHANNELS = "data.channels=['ax', 'gx', 'ay', 'gy', 'az', 'gz', 'heat']"
PROFILE = Profile((0.0,) * 6 + (300.0,), (1.0,) * 6 + (5.0,))
WINDOWS = np.float32(np.random.default_rng(0).normal(PROFILE.mean, PROFILE.scale, (300, 8, 7)))


def varied(setting):
    return augmented(WINDOWS.copy(), make_job(CHANNELS, setting), PROFILE, np.random.default_rng(1))


def test_rotation_turns_every_sensor_alike_by_no_more_than_the_angle():
    before, after = (
        (x[..., 0:6:2], x[..., 1:6:2]) for x in (WINDOWS, varied("augment.rotation=30"))
    )
    for (u, v), (p, q) in [(before, after), (before[:1] * 2, after[:1] * 2)]:
        np.testing.assert_allclose((u * v).sum(2), (p * q).sum(2), atol=1e-4)
    cosines = (before[0] * after[0]).sum(2) / (before[0] ** 2).sum(2)
    assert 25 < np.degrees(np.arccos(cosines.min())) <= 30.01
    assert (varied("augment.rotation=30")[..., 6] == WINDOWS[..., 6]).all()


def test_scaling_and_jitter_are_in_each_channels_own_terms():
    stretch = (varied("augment.scaling=0.2") - PROFILE.mean).std(1) / (WINDOWS - PROFILE.mean).std(
        1
    )
    assert (stretch.min(), stretch.max()) == pytest.approx((0.8, 1.2), abs=0.01)
    assert varied("augment.scaling=0.2")[..., 6].mean() == pytest.approx(300, abs=0.5)
    noise = (varied("augment.jitter=0.1") - WINDOWS).std((0, 1))
    np.testing.assert_allclose(noise, 0.1 * np.array(PROFILE.scale), rtol=0.1)


@pytest.mark.parametrize(
    ("channels", "triads"),
    [
        (["Acc_X", "Acc_Y", "Acc_Z", "max"], [[0, 1, 2]]),
        (["z-axis", "y-axis", "x-axis"], [[2, 1, 0]]),
        (["accX (g)", "accY (g)", "accZ (g)", "gx", "gy"], [[0, 1, 2]]),
    ],
)
def test_axes_are_found_by_name(channels, triads):
    assert Augment().triads(channels) == triads


def test_balancing_draws_a_rare_class_as_often_as_a_common_one():
    labels = np.r_[np.zeros(1900, int), np.full(100, 2)]
    drawn = balanced(np.arange(2000), labels, np.random.default_rng(0))
    assert (labels[drawn] == 2).mean() == pytest.approx(0.5, abs=0.04)
