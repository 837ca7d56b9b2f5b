"""What the status says of work that is under way."""

import subprocess
import sys

from support.fleet import Fleet
from support.logs import make_job

from aggregator.commands.status import _text
from aggregator.console import metrics
from aggregator.console.process import AggregatorHealth


def test_it_follows_a_rollout_and_a_cohorts_turn(pump_logs):
    settings = "cohorts.tag=site", "release.rule=always", "release.stages=[0.5]", "release.soak=9"
    fleet = Fleet(make_job(*settings))
    for index, site in enumerate(("oslo", "oslo", "rome")):
        fleet.add(f"pump-{index}", pump_logs / f"pump-{index}", tags={"site": site})
    fleet.until(lambda: fleet.core.run.rollout.state.phase == "soak")
    status = fleet.status
    assert (status.rollout.stage, status.rollout.canaries, status.rollout.installed) == (1, 2, 2)
    assert (status.release, status.serving) == (None, {1: 2})

    fleet.until(lambda: fleet.status.open_rounds)
    assert "round 1 for site=oslo: 0 of 2 devices have answered" in _text(fleet.status, 9)
    assert (fleet.status.states["training"], fleet.status.states["ready"]) == (2, 1)
    status = fleet.finish().status
    assert (status.cohorts, status.serving) == ({"site=oslo": 2, "site=rome": 3}, {2: 2, 3: 1})


def test_in_async_mode_each_open_round_counts(pump_logs):
    fleet = Fleet(make_job("aggregate.mode=async", "aggregate.buffer=1", rounds=20), pump_logs)
    fleet.until(lambda: len(fleet.status.open_rounds) > 1)
    status = fleet.status
    owed = sum(each.chosen - each.answered for each in status.open_rounds)
    assert owed == status.states["training"] > 1


def test_a_masked_round_is_open_through_all_its_steps(pump_logs):
    fleet = Fleet(make_job("privacy.secure_aggregation=true", rounds=2), pump_logs)
    fleet.until(lambda: fleet.round == 1)
    assert [(each.round, each.chosen) for each in fleet.status.open_rounds] == [(2, 3)]
    assert "secure aggregation (3 devices, 2 neighbours each" in _text(fleet.status, 9)


def test_the_budget_that_is_spent_reaches_the_text_and_the_metrics(pump_logs):
    public = 'classes=["idle","run","stall"]', "normalisation={flow=[12,2],heat=[300,20]}"
    fleet = Fleet(make_job(*(f"privacy.{each}" for each in ("epsilon=8", *public))), pump_logs)
    fleet.until(lambda: fleet.round == 2)
    status = fleet.status
    assert 0 < status.privacy.spent < 8
    assert f"epsilon {status.privacy.spent:.3g} of 8 spent" in _text(status, 9)
    served = (
        metrics.FleetCollector(status, [], [], AggregatorHealth(True, True)).exposition().decode()
    )
    assert f"covey_privacy_epsilon_spent {status.privacy.spent}\n" in served
    assert "covey_privacy_epsilon_budget 8.0\n" in served


def test_reading_the_status_loads_no_runtime():
    code = "import sys, aggregator.console.app; print('onnxruntime' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
