import dataclasses

import pytest
from msgspec.structs import replace
from support.logs import make_job

from aggregator.jobs import gate
from aggregator.jobs.evidence import weigh
from covey.privacy.scores import fault_in_scores
from covey.profile import Profile
from covey.wire.answers import DeviceScore, Scores, Tally
from covey.wire.instructions import Score

TWO_CLASSES = Profile((0,), (1,), ("ok", "fault"), (1, 1))


def scored(new, old, losses=(10, 20), tags=None, windows=(100, 100)):
    """`new` and `old` are each class's hits; a miss is taken for the other class."""

    def tally(hits, loss):
        said = hits[0] + windows[1] - hits[1], hits[1] + windows[0] - hits[0]
        return Tally(loss, hits, said)

    rival = old and tally(old, losses[1])
    return DeviceScore(tags or {}, Scores(1, windows, 100.0, tally(new, losses[0]), rival))


def judge(scores, job, profile, fleet=0):
    return gate.judge(scores, job, profile, weigh(scores, len(scores), fleet))


@pytest.mark.parametrize(
    ("scores", "rule", "objection"),
    [
        ([scored((90, 90), None)], "loss", ""),
        ([scored((55, 55), None, losses=(95,))], "loss", "does not clearly beat guessing"),
        ([scored((90, 90), (85, 85))], "loss", ""),
        ([scored((90, 90), (85, 85), losses=(20, 20))], "loss", "its loss is"),
        ([scored((90, 90), (85, 85), losses=(30, 20))], "accuracy", ""),
        ([scored((84, 84), (85, 85))], "accuracy", "its accuracy is 0.84"),
        ([scored((900, 30), (880, 90), windows=(900, 100))], "loss", 'harms the class "fault"'),
        # Learning a class that the live release never predicts is no harm to the other.
        ([scored((85, 85), (100, 0))], "loss", ""),
        (
            [*[scored((99, 99), (80, 80))] * 3, scored((60, 60), (90, 90), tags={"city": "oslo"})],
            "loss",
            "harms the cohort city=oslo",
        ),
    ],
)
def test_the_gate(scores, rule, objection):
    found = judge(scores, make_job(f"release.rule={rule}"), TWO_CLASSES)
    assert objection in found and bool(found) == bool(objection)


@pytest.mark.parametrize(
    "scores",
    [
        Scores(1, (10, 10), 5, Tally(float("nan"), (1, 1), (10, 10))),
        Scores(1, (10, 10), 5, Tally(1, (11, 1), (10, 10))),
        Scores(1, (10, 10), 1e12, Tally(1, (1, 1), (10, 10))),
        Scores(1, (10, 10), 5, Tally(1, (10, 10), (0, 20))),
        Scores(1, (10, 10), 90, Tally(1, (1, 1), (10, 10))),
        Scores(1, (10,), 5, Tally(1, (1,), (10,))),
        Scores(1, (0, 0), 0, Tally(0, (0, 0), (0, 0))),
    ],
)
def test_scores_that_do_not_add_up_are_refused(scores):
    assert fault_in_scores(scores, Score(1, b"w"), TWO_CLASSES)
    assert not fault_in_scores(scored((90, 90), None).scores, Score(1, b"w"), TWO_CLASSES)


def test_luck_on_held_out_windows_is_not_enough_for_a_first_release():
    job, tags, scores = make_job(), {}, scored((90, 90), None).scores
    assert not judge([DeviceScore(tags, replace(scores, fit=(20, 100)))], job, TWO_CLASSES)
    assert "Check the labels" in judge(
        [DeviceScore(tags, replace(scores, fit=(99, 100)))], job, TWO_CLASSES
    )


def test_a_gateway_counts_in_the_gate_for_all_the_devices_behind_it():
    alone, site = scored((9, 9), None, windows=(10, 10)), scored((0, 0), None, windows=(500, 500))
    assert gate.totals([alone, alone, site]).windows.sum() == 40 + 200
    assert (
        gate.totals([alone, alone, dataclasses.replace(site, device_count=50)]).windows.sum()
        == 40 + 1000
    )
