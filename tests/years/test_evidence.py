import numpy as np
import pytest
from support.fleet import Fleet
from support.logs import make_job, write_fleet

from aggregator.controls import Pause
from aggregator.jobs.evidence import weigh
from aggregator.jobs.gate import judge
from covey.profile import Profile
from covey.wire.answers import DeviceScore, Scores
from edge_agent.jobs.scoring import Marks, spread_between

PROFILE, JOB = Profile((0,), (1,), ("ok", "fault"), (1, 1)), make_job()


def score(random, lead):
    """The two models differ on 12% of the windows, and by how much varies between devices."""
    truth, draws = np.arange(100) % 2, random.random(100)
    wins = 0.06 + np.clip(random.normal(lead, 0.03), -0.12, 0.12) / 2
    misses = (draws >= wins) & (draws < 0.16), (draws < wins) | ((draws >= 0.12) & (draws < 0.16))
    new, old = (Marks(0.05 + 1.4 * each, truth ^ each, truth) for each in misses)
    spread = spread_between(new, old, 1)
    return DeviceScore({}, Scores(1, (50, 50), 50, new.tally(2), old.tally(2), spread=spread))


@pytest.mark.parametrize(("lead", "least", "most"), [(-0.03, 0, 9), (0.03, 400, 1000)])
def test_of_a_thousand_candidates_few_worse_ones_ship_and_many_better_ones(lead, least, most):
    random, shipped = np.random.default_rng(0), 0
    for gate in range(1000):
        scores = [score(random, lead) for _ in range(2 + gate % 9)]
        shipped += not judge(scores, JOB, PROFILE, weigh(scores, len(scores), 100))
    assert least <= shipped <= most


def test_an_unsure_gate_waits_for_the_devices_that_are_away(tmp_path):
    fleet = Fleet(
        make_job("release.every=4", rounds=0, devices=2), write_fleet(tmp_path, 6, noise=1)
    )
    fleet.until(lambda: fleet.status.release == 1)
    fleet.cut_off("pump-2", "pump-3", "pump-4", "pump-5")
    fleet.until(lambda: "when more devices can score" in (fleet.status.candidate or ""))
    fleet.control(Pause())
    fleet.wait(600)
    unsure = fleet.lineage[-1]
    assert "on 2 of 6 devices" in unsure.evidence
    fleet.cut_off()
    for host in fleet.devices.values():
        host.start()
    fleet.wait(600)
    again = fleet.lineage[-1]
    assert again.created > unsure.created and "on 2 of" not in again.evidence
