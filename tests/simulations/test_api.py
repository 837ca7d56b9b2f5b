"""The Python API, and the example scripts that use nothing else."""

import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support.logs import job_text, write_fleet

import covey
from simulations.commands.simulate import simulate
from simulations.commands.sweep import sweep

MANUAL = (Path(__file__).parents[2] / "docs" / "python-reference.md").read_text()


@pytest.fixture
def example(tmp_path, monkeypatch, capsys, pump_logs):
    def run(name, *more):
        (tmp_path / "job.toml").write_text(job_text())
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, "job.toml", str(pump_logs), *map(str, more)])
        runpy.run_module(f"simulations.examples.{name}", run_name="__main__")
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    return run


def test_slower_links_take_longer(example):
    lte, satellite, nb_iot = (float(words[1]) for words in example("links"))
    assert lte < satellite < nb_iot


def test_the_median_outlasts_faulty_devices(example, tmp_path):
    scores = dict(example("faults", write_fleet(tmp_path / "test", 1, first_seed=9)))
    assert list(scores) == ["mean", "median"] and float(scores["median"].rstrip("%")) > 90


def test_a_script_needs_no_main_guard_and_no_dask(tmp_path, pump_logs):
    (tmp_path / "job.toml").write_text(job_text())
    script = Path(covey.__file__).parents[1] / "simulations" / "examples" / "tune.py"
    no_dask = "import sys; sys.modules['dask'] = sys.modules['distributed'] = None\n"
    (tmp_path / "tune.py").write_text(no_dask + script.read_text())
    test = write_fleet(tmp_path / "test", 1, first_seed=9)

    command = [sys.executable, "tune.py", "job.toml", pump_logs, test]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert float(re.search(r"gives accuracy (\S+)", done.stdout + done.stderr)[1]) > 0.9
    assert (tmp_path / "covey-simulation" / "report.html").exists()


def test_the_manual_lists_every_name_and_every_flag_is_an_argument():
    classes = ["Agent", "Client", "CoveyError", "InputError", "Model"]
    assert dir(covey) == [*classes, "layers", "simulate", "sweep"]
    assert all(getattr(covey, name) and f"covey.{name}" in MANUAL for name in dir(covey))
    for function, command in (covey.simulate, simulate), (covey.sweep, sweep):
        arguments = set(inspect.signature(function).parameters)
        assert {each.name for each in command.params} - arguments <= {"seed", "as_json", "tries"}
        shown = re.findall(r"(?:\(|, )(\w+)", re.search(rf"`{command.name}\(.*", MANUAL)[0])
        assert arguments - set(shown) == set()
