"""A score is of all that it was given, or it says what it lacks."""

import json

import pytest
from click.testing import CliRunner
from support.logs import job_text, write_fleet, write_log

import covey
from covey.cli import root
from covey.errors import InputError


def rehearse(pump_logs, tmp_path):
    (tmp_path / "job.toml").write_text(job_text())
    job, test, out = (tmp_path / name for name in ("job.toml", "test", "out"))
    return covey.simulate(job, pump_logs, test=test, out=out, processes=1)


@pytest.mark.parametrize("content", [b"time,flux\n1,2\n2,3\n", bytes(range(256)) * 9])
def test_a_test_log_that_cannot_be_read_is_refused(content, pump_logs, tmp_path):
    write_fleet(tmp_path / "test", 2, first_seed=7)
    (tmp_path / "test" / "pump-1" / "broken.csv").write_bytes(content)

    with pytest.raises(InputError, match=r"broken\.csv"):
        rehearse(pump_logs, tmp_path)


def test_labels_that_the_model_lacks_are_named_and_count_as_misses(pump_logs, tmp_path):
    log = write_log(tmp_path / "test" / "log.csv", 7, labels=("idle", "run", "jam"))
    (tmp_path / "test" / "README.txt").write_text("Pump 7, in March.\n")

    report = rehearse(pump_logs, tmp_path)
    words = "evaluate", report.model, str(log), "--json"
    done = CliRunner().invoke(root, words, catch_exceptions=False)

    assert any("lacks their labels: jam" in note for note in report.notes)
    assert json.loads(done.stdout)["unknown_classes"] == {"jam": 49}
    assert "49 of 147 windows count as misses" in done.stderr
    assert json.loads(done.stdout)["metrics"]["accuracy"] <= 2 / 3

    write_log(log, 7, labels=("a1", "a2", "a3"))
    with pytest.raises(InputError, match="none of the model's classes"):
        CliRunner().invoke(root, words, catch_exceptions=False)
