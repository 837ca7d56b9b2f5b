"""An edit to `[data]` makes a revision, and a release is served as it was trained and judged."""

import json

import numpy as np
import pytest
from support.fleet import Fleet
from support.gateways import GatewayHost
from support.logs import job_text, make_job
from support.processes import covey, covey_json

from aggregator.controls import Rollback
from aggregator.core import Edited
from aggregator.monitoring.lineage import read_model
from covey.datasets import open_dataset
from covey.evaluation import evaluate, job_of
from covey.predictor import Predictor
from covey.wire.messages import Order

SETTINGS = "data.window=16", "data.stride=8", "model.architecture=mlp", "release.every=5"


def rows(seed, first=0, count=1500, hertz=(1.0, 4.0), name="flow"):
    """At 50 Hz, two states that differ only in how fast they swing."""
    random, lines = np.random.default_rng(seed), [f"time,{name},heat,state"]
    for state, pace in zip(("idle", "run"), hertz, strict=True):
        for _ in range(count):
            time = (first + len(lines)) / 50
            flow, heat = np.sin(2 * np.pi * pace * time) + random.normal(0, 0.1), random.normal()
            lines.append(f"{time:.2f},{flow:.3f},{heat:.3f},{state}")
    return "\n".join(lines) + "\n"


def write_logs(folder, **shape):
    for index in range(4):
        (folder / f"pump-{index}").mkdir(parents=True)
        (folder / f"pump-{index}" / "log.csv").write_text(rows(index, **shape))
    return folder


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return write_logs(tmp_path_factory.mktemp("swings"))


def started(logs, *settings, gateway=False):
    fleet = Fleet(make_job(*SETTINGS, *settings, rounds=5))
    token = GatewayHost(fleet.aggregator, "depot").token() if gateway else None
    for index in range(3):
        fleet.add(f"pump-{index}", logs / f"pump-{index}", token if index else None)
    return fleet.finish(), token


def edit(fleet, *settings, rounds):
    fleet.aggregator.job = make_job(*SETTINGS, *settings, rounds=rounds)
    fleet.aggregator.feed(Edited(fleet.aggregator.job))
    fleet.wait(5)
    return fleet.finish()


def accuracy_as_served(model, logs):
    """On a device that never trained, with no settings but those in the file."""
    model = Predictor(model)
    job = job_of(model)
    return evaluate(model, job, open_dataset(logs / "pump-3", job, held_out=0).train)["accuracy"]


def period_of(model):
    return job_of(Predictor(model)).data.period


@pytest.mark.parametrize("gateway", [False, True])
def test_a_release_carries_the_settings_that_it_was_trained_with(logs, gateway):
    always = "release.rule=always"
    fleet, token = started(logs, always, gateway=gateway)
    first = read_model(fleet.aggregator.records)

    edit(fleet, always, "data.period=0.1", rounds=15)
    fleet.add("late", logs / "pump-3", token)
    fleet.wait(60)

    latest = read_model(fleet.aggregator.records)
    assert (period_of(first), period_of(latest)) == (None, 0.1)
    assert all(host.model == latest for host in fleet.devices.values())
    assert accuracy_as_served(latest, logs) > 0.95 and not fleet.status.notes
    assert read_model(fleet.aggregator.records, 1) == first

    fleet.aggregator.start()  # The revisions outlive a restart, and a rollback crosses them.
    fleet.control(Rollback(1))
    fleet.wait(60)
    assert all(host.model == first for host in fleet.devices.values())


def test_an_edit_sends_no_graph_again(logs):
    fleet, _ = started(logs)
    before = len(fleet.sent(Order))

    edit(fleet, "data.period=0.1", rounds=10)

    orders = fleet.sent(Order)[before:]
    assert not any(each.revision for each in orders)
    assert sum(len(each.revisions) for each in orders) == 3


def test_an_edit_that_loses_the_signal_does_not_replace_a_good_release(tmp_path):
    """At one row in five, 10 Hz and 20 Hz look alike. The old release would fail on that too."""
    logs = write_logs(tmp_path, hertz=(10.0, 20.0))
    fleet, _ = started(logs)
    good = read_model(fleet.aggregator.records)

    edit(fleet, "data.period=0.1", rounds=15)

    assert accuracy_as_served(good, logs) > 0.95
    assert [each.state for each in fleet.lineage] == ["live", "rejected", "rejected"]
    assert all(host.model == good for host in fleet.devices.values())
    (note,) = fleet.status.notes
    assert "release 1 is served with" in note and "data.period that it was trained with" in note


def test_a_candidate_at_the_gate_keeps_its_own_settings_through_an_edit(logs):
    fleet = Fleet(make_job(*SETTINGS, rounds=5))
    for index in range(3):
        fleet.add(f"pump-{index}", logs / f"pump-{index}")
    fleet.until(lambda: fleet.core.run.rollout.poll is not None)

    edit(fleet, "data.period=0.1", rounds=5)

    model = read_model(fleet.aggregator.records)
    assert period_of(model) is None and fleet.lineage[0].metrics["accuracy"] > 0.95
    assert "raise train.rounds" in fleet.status.notes[0]


def test_a_renamed_column_stops_predictions_aloud_and_an_alias_resumes_them(processes, tmp_path):
    job, folder, out = tmp_path / "job.toml", tmp_path / "logs", tmp_path / "predictions.jsonl"
    job.write_text(job_text(rounds=3, devices=1) + '[release]\nrule = "always"\n')
    folder.mkdir()
    (folder / "first.csv").write_text(rows(0, count=200))
    processes.agent("pump", folder, processes.serve(job), "--predictions", out)
    processes.until(lambda: processes.status.done)

    def sources():
        lines = out.read_text().splitlines(keepends=True) if out.exists() else []
        return {json.loads(line)["source"] for line in lines if line.endswith("\n")}

    def device():
        return covey_json("status", "--state", processes.state)["devices"][0]

    (folder / "second.csv").write_text(rows(1, first=1000, count=200, name="Durchfluss"))
    processes.until(lambda: "predictions have stopped" in (device()["reason"] or ""))
    assert device()["state"] == "failing" and '"flow"' in device()["reason"]
    doctor = covey("doctor", "--state", tmp_path / "pump", "--data", folder, expect=1)
    assert "aliases" in doctor.stdout and not any("second" in each for each in sources())

    job.write_text(job.read_text().replace("[data]", '[data]\naliases = { flow = "Durchfluss" }'))

    processes.until(lambda: any("second" in each for each in sources()))
    processes.until(lambda: device()["state"] == "ready" and not device()["reason"])
    assert device()["release"] == 1
