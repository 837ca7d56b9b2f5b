"""Personal models. One pump of four has two of its states' names the other way round."""

import json

import numpy as np
import onnx
import pytest
from support.fleet import Fleet
from support.logs import STATES, job_text, make_job, write_fleet, write_log

from aggregator.controls import Rollback
from aggregator.core import Edited
from aggregator.monitoring.lineage import read_model
from covey.compiler.plan import check_architecture
from covey.datasets import open_dataset
from covey.errors import InputError
from covey.evaluation import evaluate
from covey.faults import Code, Fault
from covey.predictor import PERSONAL, Predictor
from edge_agent.jobs.work import Hold, Personalise
from simulations.rehearsal import simulate

SWAPPED = ("run", "idle", "stall")
PLAIN = "release.rule=always", "release.every=3", "compression.ratio=20"
HEAD = 'personal.layers=["head"]'


def job(*settings):
    return make_job(*PLAIN, *settings, rounds=6, devices=4, architecture="mlp")


@pytest.fixture
def logs(tmp_path):
    write_log(tmp_path / "fleet" / "odd" / "log.csv", 7, labels=SWAPPED)
    return write_fleet(tmp_path / "fleet")


def finished(settings, logs):
    fleet = Fleet(settings, logs).finish()
    fleet.wait(5)
    return fleet, fleet.devices["odd"]


def is_personal(host):
    return PERSONAL in Predictor(host.model).metadata


def accuracy(model, log):
    return evaluate(Predictor(model), job(), open_dataset(log, job(), held_out=0).train)["accuracy"]


def tensors(model):
    return {x.name: x.raw_data for x in onnx.load_from_string(model).graph.initializer}


@pytest.mark.parametrize(("pattern", "layers"), [("head", 1), ("*", 3)])
def test_a_device_tunes_only_its_personal_layers(logs, tmp_path, pattern, layers):
    fleet, odd = finished(job(f'personal.layers=["{pattern}"]'), logs)

    release, later = (
        read_model(fleet.aggregator.records),
        write_log(tmp_path / "t.csv", 8, labels=SWAPPED),
    )
    assert accuracy(release, later) < 0.5 and accuracy(odd.model, later) > 0.95
    tuned = {name for name, own in tensors(odd.model).items() if own != tensors(release)[name]}
    assert len(tuned) == 2 * layers and "head.weight" in tuned


def test_the_fleets_model_is_the_same_as_without_them(logs):
    jobs = job("compression.ratio=1"), job("compression.ratio=1", 'personal.layers=["*"]')

    plain, personal = (read_model(finished(each, logs)[0].aggregator.records) for each in jobs)

    assert plain == personal


def test_it_is_dropped_once_it_loses_on_newer_windows(logs):
    fleet, odd = finished(job(HEAD), logs)
    assert is_personal(odd)

    # The new recording is all held out, and has the fleet's names for the states.
    write_log(logs / "odd" / "log2.csv", 8, rows=70, labels=STATES)
    odd.core.run._readiness.survey_again(forget=False)
    odd.settle()
    fleet.wait(5)

    assert odd.model == read_model(fleet.aggregator.records)
    assert "the personal model is not served" in odd.notices[-1]


def test_it_outlives_a_restart_without_a_break(logs):
    fleet, odd = finished(job(HEAD), logs)
    own, swaps = odd.model, []
    odd.worker.installer._swap = swaps.append

    odd.start()
    fleet.wait(30)

    assert is_personal(odd) and odd.model == own and not swaps


def test_a_rollback_does_not_wait_for_tuning_and_is_not_undone_by_it(logs):
    fleet, odd = finished(job(HEAD), logs)
    apply, tuning = odd.apply, []
    odd.apply = lambda e: tuning.append(e) if isinstance(e, Personalise) else apply(e)
    odd.start()
    fleet.until(lambda: tuning)

    fleet.control(Rollback())
    fleet.until(lambda: fleet.device("odd").release == 1, seconds=5)
    odd.apply = apply
    odd.feed(odd.worker.run(tuning[0]))

    assert odd.model == read_model(fleet.aggregator.records)
    fleet.wait(5)
    assert is_personal(odd) and Predictor(odd.model).metadata["covey.release"] == "1"


def test_an_edit_turns_it_on_and_off_but_not_against_the_owners_policy(logs):
    fleet, odd = finished(job(), logs)
    odd.feed(Hold("policy", Fault(Code.BATTERY)))

    fleet.aggregator.feed(Edited(job(HEAD)))
    fleet.wait(30)
    assert not is_personal(odd)
    odd.feed(Hold("policy", None))
    fleet.wait(30)
    assert is_personal(odd)

    fleet.aggregator.feed(Edited(job()))
    fleet.wait(30)
    assert odd.model == read_model(fleet.aggregator.records)


def test_a_personal_model_goes_if_it_was_turned_off_while_the_device_was_down(logs):
    fleet, odd = finished(job(HEAD), logs)
    assert is_personal(odd)
    odd.start()
    odd.feed(Hold("policy", Fault(Code.BATTERY)))
    fleet.aggregator.feed(Edited(job()))
    fleet.wait(30)
    odd.feed(Hold("policy", None))
    fleet.wait(30)
    assert odd.model == read_model(fleet.aggregator.records)


def test_a_device_with_too_little_held_out_serves_the_release(logs):
    write_log(logs / "odd" / "log.csv", 7, rows=40, labels=SWAPPED)

    fleet, odd = finished(job(HEAD), logs)

    assert odd.model == read_model(fleet.aggregator.records)
    assert "10 held-out windows" in odd.notices[-1]


def test_a_rehearsal_scores_each_test_log_with_its_devices_model(logs, tmp_path):
    later = write_log(tmp_path / "test" / "odd.csv", 8, labels=SWAPPED)

    report = simulate(job(HEAD), logs, tmp_path / "out", later.parent)

    own = (tmp_path / "out" / "devices" / "odd.onnx").read_bytes()
    assert report.metrics["accuracy"] == accuracy(own, later) > 0.95
    assert any("of 4 devices serve a personal model" in note for note in report.notes)


def test_a_real_agent_predicts_with_its_personal_model_after_a_kill(processes, logs, tmp_path):
    text = job_text(6, 3, "mlp") + '[personal]\nlayers = ["head"]\n[release]\nrule = "always"\n'
    (tmp_path / "job.toml").write_text(text)
    token = processes.serve(
        tmp_path / "job.toml", "--broker", f"mqtt://127.0.0.1:{processes.mosquitto()}"
    )
    for name in ("pump-0", "pump-1"):
        processes.agent(name, logs / name, token)
    said = tmp_path / "said.jsonl"
    processes.agent("odd", logs / "odd", token, "--predictions", said)
    processes.says("odd", "serving a personal model")

    processes.kill("odd")
    processes.start("odd")
    processes.says("odd", "serving release 1", times=2)
    write_log(logs / "odd" / "log2.csv", 8, rows=40, labels=SWAPPED)
    processes.until(lambda: said.exists() and said.read_text().count("log2.csv") >= 29)

    live = [json.loads(line) for line in said.read_text().splitlines() if "log2.csv" in line]
    assert all(each["personal"] for each in live)
    assert np.mean([each["prediction"] == SWAPPED[(each["row"] - 1) // 40] for each in live]) > 0.8


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["personal.steps=5"], "does not say what"),
        (['personal.layers=["haed"]'], "matches no tensor"),
        (['personal.layers=["head", "!head"]'], "nothing to tune"),
        ([HEAD, "data.held_out=0"], "nothing to judge"),
        ([HEAD, "model.task=anomaly"], "known answers"),
    ],
)
def test_a_personal_model_that_could_not_be_made_or_judged_is_refused(settings, words):
    with pytest.raises(InputError, match=words):
        check_architecture(job(*settings))
