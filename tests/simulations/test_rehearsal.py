import shutil
from pathlib import Path

import pytest
from support.logs import make_job, write_fleet

from covey.errors import InputError
from simulations.fleet.corpus import find_devices
from simulations.rehearsal import simulate


def test_the_seed_fixes_the_model(pump_logs, tmp_path):
    models = [
        Path(simulate(make_job(f"train.seed={seed}"), pump_logs, tmp_path).model).read_bytes()
        for seed in (1, 1, 2)
    ]
    assert models[0] == models[1] != models[2]


def test_with_no_test_logs_it_scores_held_out_windows_and_says_so(pump_logs, tmp_path):
    report = simulate(make_job(), pump_logs, tmp_path)
    assert "held-out" in report.scored_on and report.metrics["accuracy"] > 0.9


def test_a_model_that_fails_the_gate_is_not_called_a_release(tmp_path):
    noise = write_fleet(tmp_path / "logs", noise=1000)
    report = simulate(make_job(), noise, tmp_path)
    assert report.release is None and report.model.endswith("candidate.onnx")
    assert "nothing was released" in report.notes[0]


def test_a_stray_file_in_the_fleet_is_a_note_and_not_a_stop(pump_logs, tmp_path):
    fleet = shutil.copytree(pump_logs, tmp_path / "logs")
    (fleet / "todo.txt").write_text("Logs from the pumps.\n")
    report = simulate(make_job(), fleet, tmp_path)
    assert report.release == 1 and report.notes[0].startswith("todo: ")


def test_too_few_devices_is_explained(pump_logs, tmp_path):
    with pytest.raises(InputError, match="3 of 8 devices are ready"):
        simulate(make_job(devices=8), pump_logs, tmp_path)


def test_devices_keep_their_extensions_only_if_they_would_clash(tmp_path):
    for name in ("a.csv.gz", "b.csv", ".DS_Store", "LICENSE"):
        (tmp_path / name).touch()
    assert list(find_devices(tmp_path, make_job())) == ["a", "b"]
    (tmp_path / "a.csv").touch()
    assert list(find_devices(tmp_path, make_job())) == ["a.csv", "a.csv.gz", "b.csv"]
