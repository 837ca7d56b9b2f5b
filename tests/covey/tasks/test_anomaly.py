import numpy as np
import pytest
from support.logs import make_job

from covey.sketch import sketch_of
from covey.tasks import TASKS
from covey.wire.answers import DeviceScore, Scores, Tally

SCORES = np.random.default_rng(0).exponential(1, (8, 500))
SKETCHES = [sketch_of(scores) for scores in SCORES]


def job(rate):
    return make_job("model.task=anomaly", "anomaly.scope=fleet", f"anomaly.false_alarm_rate={rate}")


def scores_of(sketches):
    return [DeviceScore({}, Scores(1, (500,), 1.0, Tally(1.0), sketch=each)) for each in sketches]


def release_metadata(sketches, job):
    return TASKS["anomaly"].release_metadata(scores_of(sketches), job)


def warning(sketches, job):
    return TASKS["anomaly"].release_warning(scores_of(sketches), job)


def threshold(sketches):
    return float(release_metadata(sketches, job(0.02))["covey.threshold"])


def test_the_threshold_is_the_quantile_of_all_the_devices_scores():
    assert threshold(SKETCHES) == pytest.approx(np.quantile(SCORES, 0.98), rel=0.02)


def test_one_devices_absurd_scores_do_not_raise_it():
    glitches = sketch_of(np.where(np.arange(500) < 200, 1e12, SCORES[0]))

    assert threshold([*SKETCHES, glitches]) == pytest.approx(threshold(SKETCHES), rel=0.05)


def test_one_device_claiming_countless_low_scores_does_not_set_it():
    assert threshold([*SKETCHES, {0: 10**15}]) > np.quantile(SCORES, 0.95)


def test_a_task_with_no_scores_gets_no_threshold_and_no_warning():
    assert (release_metadata([{}, {}], job(0.01)), warning([{}, {}], job(0.01))) == ({}, "")


def test_a_rate_that_the_windows_cannot_back_is_said_so():
    assert "2,500 separate held-out windows, and there are 2,000" in warning(SKETCHES, job(4e-4))
    assert not warning(SKETCHES, job(0.001))
