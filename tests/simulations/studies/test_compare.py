import zlib

import pytest
from support.logs import job_text, make_job
from support.processes import covey_json

from simulations.fleet.scenario import Scenario, load_scenario
from simulations.fleet.splits import Partition, Split
from simulations.studies import recipes
from simulations.studies.approaches import APPROACHES, ApproachInputs, measure


def test_each_architecture_runs_at_each_size_and_sync_is_the_rehearsal_itself(pump_logs, tmp_path):
    (tmp_path / "job.toml").write_text(job_text(devices=2))
    flags = "--devices", "2", "--compare", "--set", "scenario.link=nb-iot", "--out", tmp_path

    report = covey_json("simulate", tmp_path / "job.toml", pump_logs, *flags)

    rows = {(row["devices"], row["approach"]): row for row in report["comparison"]}
    assert list(rows) == [(size, name) for size in (1, 2) for name in APPROACHES]
    for row in rows.values():
        assert row["metrics"]["accuracy"] > 0.6 and row["memory_bytes"] > 20e6
        assert row["device_cpu_seconds"] > 0 and row["windows_per_second"] > 0
    sync, traffic = rows[2, "federated, sync"], report["traffic"]
    apart = abs(sync["metrics"]["accuracy"] - report["metrics"]["accuracy"])
    assert sync["seeds"] == 3 and apart <= 1.16 * sync["spreads"]["accuracy"] + 1e-9  # 2 / √3
    assert sync["network_bytes"] == traffic["up"] + traffic["down"]
    assert rows[2, "each device alone"]["network_bytes"] == 0
    assert "selected data to the cloud" in (tmp_path / "report.html").read_text()


def inputs(sources, *settings, scenario=None):
    test = [each.sets["held_out"] for each in sources]
    return ApproachInputs(
        make_job(*settings), Partition(sources, Split(), 0), scenario or Scenario(), test
    )


def test_the_cloud_is_charged_for_the_deflated_rows_and_for_less_if_they_are_selected(sources):
    raw, selected = (
        APPROACHES[f"{which} data to the cloud"](inputs(sources))
        for which in ("all raw", "selected")
    )

    rows = sum(len(zlib.compress(each.sets["train"].table.values.tobytes())) for each in sources)
    model = 3 * len(zlib.compress(raw.models[0]))
    assert 1 < (raw.network - model) / rows < 1.15
    assert 0.15 < (selected.network - model) / rows < 0.4  # A tenth, but with no overlap.


def test_wrong_labels_are_wrong_in_the_cloud_too(sources):
    flipped = inputs(sources, scenario=load_scenario({"fault": "flip_labels"}))
    assert measure("all raw data to the cloud", flipped).metrics["accuracy"] < 0.1


def test_an_architecture_that_the_job_rules_out_says_why(sources):
    settings = "model.task=forecast", "data.target=flow", "model.architecture=linear"
    row = measure("federated, async", inputs(sources, *settings, "train.method=ridge"))
    assert "ridge regression is solved from plain sums" in row.note and not row.metrics


@pytest.mark.parametrize(
    ("losses", "kept"),
    [
        ((1, 0.5, 0.3, 0.4), 40),
        ((1, 0.99), 20),
        ((1, 1.2), 10),
        ((9, 8, 7, 6, 5), 160),
        ((0.004, 0.002), 20),
    ],
)
def test_a_baseline_trains_until_it_stops_improving(losses, kept):
    left = [*losses]

    def train(job):
        assert job.release.every == job.train.rounds
        return job.train.rounds, left.pop(0)

    assert recipes.until_level(recipes.in_one_place(make_job(rounds=10), 3), train) == kept
    assert left == []


def test_a_pooled_baseline_that_was_cut_short_is_trained_on(sources):
    short = inputs(sources, "train.rounds=1", "train.steps=1", "optimiser.rate=0.01")
    cloud, fleet = (APPROACHES[x](short) for x in ("all raw data to the cloud", "federated, sync"))
    assert cloud.held_out_loss < 0.5 * fleet.held_out_loss < 0.5


def test_each_recipe_trains_about_as_much():
    job = make_job("train.steps=5", "train.devices_per_round=20", rounds=10)

    buffered = recipes.federated(job, "async", 50)

    assert buffered.train.rounds * 4 == pytest.approx(10 * 20)
    assert buffered.aggregate == make_job("aggregate.mode=async").aggregate
    assert recipes.federated(buffered, "sync", 50) == job
    assert recipes.in_one_place(job, 50).train.steps == 5 * 20
