"""A scenario must not make a fleet look better or cheaper than it is, unremarked."""

import tomllib

import pytest
from support.logs import job_text

import covey


def simulate(logs, out, scenario, *settings, **options):
    job = tomllib.loads(job_text())
    return covey.simulate(
        job, logs, out=out, scenario=scenario, settings=settings, processes=1, **options
    )


def test_churn_does_not_lower_the_bill(pump_logs, tmp_path):
    settings = "train.rounds=8", "train.interval=86400", "link.heartbeat=20000"
    calm, churning = (
        simulate(pump_logs, tmp_path, scenario, *settings) for scenario in ({}, {"churn": 0.3})
    )
    assert churning.mb_per_month.median > calm.mb_per_month.median
    assert any("were replaced" in note for note in churning.notes)


def test_devices_that_never_join_are_counted(pump_logs, tmp_path):
    report = simulate(pump_logs, tmp_path, {"hours_per_day": 8}, devices=20)
    assert f"{20 - len(report.devices)} of the fleet's 20 devices had not" in " ".join(report.notes)


def test_a_group_with_no_device_in_it_is_refused(pump_logs, tmp_path):
    with pytest.raises(covey.InputError, match="none of 3 devices"):
        simulate(pump_logs, tmp_path, {"group": [{"share": 0.1, "fault": "scale"}]})
