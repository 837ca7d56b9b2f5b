import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
import tomllib

import psutil
import pytest
from support.logs import job_text, write_fleet, write_log
from support.processes import covey as command

import covey
from simulations.studies.space import Range, candidates, parse_space

RATES = {"optimiser.rate": [1e-6, 0.05]}
JOB = tomllib.loads(job_text())


def test_a_folds_score_is_that_of_a_rehearsal_without_its_devices(tmp_path):
    logs, job = write_fleet(tmp_path / "logs", noise=2), tmp_path / "job.toml"
    job.write_text(job_text())

    done = command("sweep", job, logs, "--try", "optimiser.rate=1e-6,0.05", "--out", tmp_path)

    best, scores = tmp_path / "best.toml", []
    assert tomllib.loads(best.read_text()) == JOB | {"optimiser": {"rate": 0.05}}
    for device in sorted(logs.iterdir()):
        rest = tmp_path / f"without {device.name}"
        shutil.copytree(logs, rest, ignore=shutil.ignore_patterns(device.name))
        settings = {"train.min_devices": 2}
        report = covey.simulate(best, rest, test=device, out=tmp_path, settings=settings)
        scores.append(report.metrics["accuracy"])
    printed = float(done.stdout.splitlines()[1].split()[1].rstrip("%"))
    assert printed == pytest.approx(100 * statistics.mean(scores), abs=0.7)
    assert "nothing passed the gate in 3 of 3 folds" in done.stderr


def test_it_resumes_after_an_interruption_and_a_torn_line(pump_logs, tmp_path, pool_in_place):
    whole = covey.sweep(JOB, pump_logs, RATES, out=tmp_path / "whole")
    pool_in_place.limit = 4
    with pytest.raises(KeyboardInterrupt):
        covey.sweep(JOB, pump_logs, RATES, out=tmp_path)
    log = tmp_path / "trials.jsonl"
    log.write_bytes(log.read_bytes()[:-20])

    resumed = covey.sweep(JOB, pump_logs, RATES, out=tmp_path)

    assert (resumed.candidates, resumed.resumed) == (whole.candidates, 3)
    assert covey.sweep(JOB, pump_logs, RATES, out=tmp_path).resumed == 6


def test_an_edit_to_the_job_or_the_logs_is_not_answered_from_old_trials(tmp_path, pool_in_place):
    logs = write_fleet(tmp_path / "logs", 2)

    def resumed(**options):
        return covey.sweep(
            JOB, logs, {"data.window": [4]}, folds=2, out=tmp_path, **options
        ).resumed

    assert [resumed(), resumed(), resumed(settings={"train.rounds": 2})] == [0, 2, 0]
    assert resumed(scenario={"link": "lte"}) == 0
    write_log(logs / "pump-0" / "log.csv", seed=7)
    assert resumed() == 0


def test_a_candidate_that_cant_run_is_noted_and_a_lower_error_ranks_first(
    pump_logs, tmp_path, pool_in_place
):
    settings = {"model.task": "forecast", "data.target": "flow", "model.architecture": "linear"}
    space = {"data.window": [1, 8, 5000], "optimiser.name": ["sgd", "sdg"]}

    ranking = covey.sweep(JOB, pump_logs, space, folds=2, settings=settings, out=tmp_path)

    first, second, *failed = ranking.candidates
    assert (ranking.metric, ranking.best["data.window"]) == ("rmse", 8)
    assert first.score < second.score and all(row.score is None for row in failed)
    assert {"Did you mean" in row.note or "no usable window" in row.note for row in failed} == {
        True
    }
    assert len(list(map(json.loads, (tmp_path / "trials.jsonl").read_text().splitlines()))) == 4


def test_values_are_read_as_a_shell_leaves_them():
    given = {"a": "1,2.5,1", "b": "cnn, gru", "c": '["x"],["x","y"]', "d": "1e-3..0.1", "e": "1..4"}
    assert parse_space(given) == {
        "a": [1, 2.5],
        "b": ["cnn", "gru"],
        "c": [["x"], ["x", "y"]],
        "d": Range(0.001, 0.1),
        "e": Range(1, 4),
    }


def test_random_draws_are_distinct_extensible_and_even_in_the_logarithm():
    space = parse_space({"rate": "0.0001..1.0", "steps": "1..4"})
    many = candidates(space, 400, seed=0)

    assert many[:5] == candidates(space, 5, seed=0) != candidates(space, 5, seed=1)
    assert 0.005 < statistics.median(each["rate"] for each in many) < 0.02
    assert {each["steps"] for each in many} == {1, 2, 3, 4}
    assert len(candidates(parse_space({"a": "1,2"}), 10, seed=0)) == 2


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({}, {}, "nothing to try"),
        ({"optimiser.rte": [1]}, {}, 'Did you mean "rate"'),
        ({"optimiser.rate": "0.1..1"}, {}, "Add --random"),
        ({"optimiser.rate": "1..0.1"}, {"random": 2}, "low end first"),
        (dict.fromkeys("abcdefghij", range(10)), {}, "10,000,000,000 candidates"),
        (RATES, {"folds": 4}, "4 folds of 3 device"),
        (RATES, {"metric": "rmse"}, "accuracy, macro_f1"),
    ],
)
def test_a_bad_sweep_is_explained(pump_logs, tmp_path, space, options, message):
    with pytest.raises(covey.InputError, match=message):
        covey.sweep(JOB, pump_logs, space, out=tmp_path, **options)


def test_kill_9_leaves_no_worker_and_no_copy_of_the_data(pump_logs, tmp_path):
    (tmp_path / "job.toml").write_text(job_text(rounds=10**6))
    (scratch := tmp_path / "scratch").mkdir()
    words = "sweep", "job.toml", pump_logs, "--try", "train.steps=1", "--processes", "1"
    parent = psutil.Popen(
        [sys.executable, "-m", "covey", *words],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.DEVNULL,
    )
    try:
        while len(list(scratch.glob("covey-*"))) < 2:  # The pool's, and a running trial's.
            assert parent.poll() is None
            time.sleep(0.05)
        workers = parent.children()
    finally:
        parent.kill()

    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    give_up = time.monotonic() + 30
    while any(map(running, workers)):
        assert time.monotonic() < give_up
        time.sleep(0.05)
    assert workers and not list(scratch.glob("covey-*/*"))
