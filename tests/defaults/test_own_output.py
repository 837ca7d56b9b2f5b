"""A command replaces only its own earlier output, and says so before it does any work."""

import os
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from plans import saved, text_model
from support.logs import job_text, write_fleet

import covey
from covey.cli import root

JOB = tomllib.loads(job_text(rounds=2))
RATES = {"optimiser.rate": [0.1]}
STORED = Path(__file__).parents[1] / "stored" / "format-1"


def run(*arguments):
    return CliRunner().invoke(root, list(map(str, arguments)), catch_exceptions=False)


def contents(folder):
    return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def refuses(folder, words, command):
    before = contents(folder)
    with pytest.raises(covey.InputError, match=words):
        command()
    assert contents(folder) == before


def as_if_written_before_manifests(folder):
    (folder / ".covey-outputs").unlink()


def simulate(logs, out, **settings):
    return covey.simulate(JOB, logs, out=out, settings=settings, processes=1)


def sweep(logs, out, job=JOB):
    return covey.sweep(job, logs, RATES, folds=2, out=out, processes=1)


def architecture(folder):
    text = "f = Flatten(x) y = MatMul(f, w)"
    return saved(text_model(text, "float[1,8,2]", w=np.eye(16, 3)), folder)


@pytest.fixture(scope="module")
def first_rehearsal(pump_logs, tmp_path_factory):
    return Path(simulate(pump_logs, tmp_path_factory.mktemp("first")).model).parent


@pytest.fixture
def rehearsed(first_rehearsal, tmp_path):
    return Path(shutil.copytree(first_rehearsal, tmp_path / "out"))


@pytest.mark.parametrize("name", ["model.onnx", "candidate.onnx", "report.html", "tensorboard"])
def test_a_rehearsal_refuses_a_users_file_before_it_reads_a_log(name, tmp_path):
    (tmp_path / name).write_text("mine")

    refuses(tmp_path, name, lambda: simulate(tmp_path.parent / "not-read", tmp_path))


def test_a_rehearsal_never_replaces_its_architecture(pump_logs, tmp_path):
    mine = {"model.architecture": architecture(tmp_path), "model.normalise": True}
    mine["model.classes"] = ["idle", "run", "stall"]

    refuses(tmp_path, "is an input", lambda: simulate(pump_logs, tmp_path, **mine))


def test_nor_its_own_output_once_that_is_the_architecture(pump_logs, rehearsed):
    mine = {"model.architecture": rehearsed / "model.onnx"}

    refuses(rehearsed, "is an input", lambda: simulate(pump_logs, rehearsed, **mine))


@pytest.mark.parametrize("earlier", [lambda folder: None, as_if_written_before_manifests])
def test_a_second_rehearsal_replaces_all_of_the_first_and_nothing_else(
    earlier, pump_logs, rehearsed
):
    earlier(rehearsed)
    (rehearsed / "tensorboard" / "notes.txt").write_text("mine")
    before = contents(rehearsed)

    report = simulate(pump_logs, rehearsed, **{"optimiser.rate": 1e-9})

    after = contents(rehearsed)
    assert report.release is None and Path("model.onnx") not in after
    assert [name.name for name in before if before[name] == after.get(name)] == ["notes.txt"]


@pytest.mark.parametrize("earlier", [lambda folder: None, as_if_written_before_manifests])
@pytest.mark.parametrize("name", ["model.onnx", "report.html"])
def test_output_that_was_edited_is_the_users(earlier, name, pump_logs, rehearsed):
    earlier(rehearsed)
    with (rehearsed / name).open("ab") as file:
        file.write(b"\x32\x04mine")  # A model's doc_string, so that it is still a release.

    refuses(rehearsed, "will not be overwritten", lambda: simulate(pump_logs, rehearsed))


@pytest.mark.parametrize("name", ["model.onnx", "tensorboard"])
def test_a_rehearsal_writes_through_no_link(name, pump_logs, rehearsed, tmp_path):
    (rehearsed / name).rename(tmp_path / name)
    (rehearsed / name).symlink_to(tmp_path / name)

    refuses(tmp_path, name, lambda: simulate(pump_logs, rehearsed))


@pytest.mark.parametrize("renames", range(1, 6))
def test_a_rehearsal_that_was_stopped_while_writing_can_run_again(
    renames, pump_logs, rehearsed, monkeypatch
):
    left, rename = iter(range(renames)), os.replace

    def stopping(*paths):
        if next(left, None) is None:
            raise KeyboardInterrupt
        rename(*paths)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", stopping)
        simulate(pump_logs, rehearsed, **{"train.seed": 1, "train.rounds": 1})

    assert simulate(pump_logs, rehearsed).release


@pytest.mark.parametrize("name", ["best.toml", "trials.jsonl"])
def test_a_sweep_refuses_a_users_file(name, pump_logs, tmp_path):
    (tmp_path / name).write_text('{"mine": 1}\n')

    refuses(tmp_path, name, lambda: sweep(pump_logs, tmp_path))


def test_a_sweep_resumes_but_keeps_a_best_job_that_is_its_input_or_was_edited(pump_logs, tmp_path):
    best = Path(sweep(pump_logs, tmp_path).job)
    as_if_written_before_manifests(tmp_path)

    assert sweep(pump_logs, tmp_path).resumed == 2
    refuses(tmp_path, "is an input", lambda: sweep(pump_logs, tmp_path, best))
    best.write_text(best.read_text() + "# Checked.\n")
    refuses(tmp_path, "has changed", lambda: sweep(pump_logs, tmp_path))


def test_check_replaces_its_own_plan_but_not_the_model_under_any_name(tmp_path):
    model, plan = architecture(tmp_path), tmp_path / "plan.onnx"
    (tmp_path / "link.onnx").symlink_to(model)
    (tmp_path / "other.onnx").write_text("mine")
    run("check", model, "--plan", plan)
    first = plan.read_bytes()

    run("check", model, "--plan", plan, "--set", "optimiser.name=adam")

    assert plan.read_bytes() != first
    for name, words in (("model", "an input"), ("link", "an input"), ("other", "earlier output")):
        target = tmp_path / f"{name}.onnx"
        refuses(tmp_path, words, lambda to=target: run("check", model, "--plan", to))


def test_init_replaces_no_log_even_by_force(tmp_path):
    log = write_fleet(tmp_path) / "pump-0" / "log.csv"

    refuses(tmp_path, "is an input", lambda: run("init", tmp_path, "-o", log, "--force"))


@pytest.fixture
def state(tmp_path):
    """An aggregator's folder with two releases."""
    return Path(shutil.copytree(STORED / "aggregator", tmp_path / "state"))


def test_export_replaces_only_an_earlier_export(state, tmp_path):
    def export(path, release=1):
        return run("export", "--state", state, "--release", release, "-o", path)

    model, table = tmp_path / "model.onnx", tmp_path / "readings.csv"
    table.write_text("a,b\n1,2\n")
    model.touch()  # As `mktemp` leaves it.
    export(model)
    first = model.read_bytes()
    as_if_written_before_manifests(tmp_path)
    export(model, 2)

    assert first != model.read_bytes()
    model.write_bytes(first + b"\x32\x04mine")
    for path in (model, table, state / "aggregator.key", state / "state.db"):
        before = path.read_bytes()
        # By a name that passes for a model, as any other is refused for its suffix.
        (link := tmp_path / f"{path.name}.onnx").symlink_to(path)
        for name in (path, link) if path == model else (link,):
            with pytest.raises(covey.InputError, match="will not be overwritten"):
                export(name)
        assert path.read_bytes() == before


@pytest.fixture
def demo(tmp_path, monkeypatch):
    """Runs the demo as far as the start of its processes, each of which leaves a file."""
    pytest.importorskip("simulations.demo.smartwatch")._load()
    from simulations.commands import progress
    from simulations.demo import smartwatch

    class Started(Exception):
        pass

    def start(job, out, *_):
        for name in ("state/aggregator/state.db", "state/wearer-01/logs/x", "output/wearer-01.log"):
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (out / name).open("x").close()
            (out / name).write_text("a process's")
        raise Started

    def run_demo():
        with pytest.raises(Started):
            run("demo", "--out", tmp_path)

    recordings = smartwatch._load()
    few = recordings | {"X": [each[:130] for each in recordings["X"]]}
    monkeypatch.setattr(smartwatch, "_load", lambda: few)
    monkeypatch.setattr(progress, "show_fleet", start)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("covey.state.lock._try_lock", lambda *_: True)  # It is all one process.
    return run_demo


@pytest.mark.parametrize("earlier", [lambda folder: None, as_if_written_before_manifests])
def test_the_demo_runs_again_but_not_over_an_edited_job_or_an_added_file(earlier, demo, tmp_path):
    demo()
    earlier(tmp_path)

    for name in ("job.toml", "fleet/wearer-01/mine.csv", "state/notes.txt", "model.onnx"):
        path = tmp_path / name
        original = path.read_bytes() if path.exists() else None
        path.write_text("mine")
        refuses(tmp_path, path.name, demo)
        path.write_bytes(original) if original else path.unlink()
    demo()


def test_an_example_runs_again_but_not_over_an_edited_job(tmp_path, monkeypatch):
    from simulations.examples.launch import example

    def lay_out(data, out, part):
        (out / "fleet" / f"{part}.csv").write_text("a\n1\n")

    def launch(*flags):
        return CliRunner().invoke(example("", lay_out), [str(tmp_path), "--out", str(out), *flags])

    out = tmp_path / "out"
    monkeypatch.setattr(os, "execv", lambda *_: None)

    assert launch().exit_code == launch("--part", "validation").exit_code == 0
    assert [each.name for each in (out / "fleet").iterdir()] == ["validation.csv"]
    (out / "job.toml").write_text("mine")
    assert launch().exit_code == 2 and (out / "job.toml").read_text() == "mine"
