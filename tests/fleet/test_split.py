"""Split learning, with whole-model training as the oracle."""

import dataclasses

import msgspec
import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from support.fleet import Fleet
from support.logs import make_job, write_log

from aggregator.controls import Forget, Rollback
from aggregator.monitoring.lineage import read_model
from covey.algorithms.split import Activations
from covey.codec.matrices import pack_matrix
from covey.compiler.plan import check_architecture
from covey.errors import InputError
from covey.faults import Code
from covey.plan.halves import cut_of
from covey.predictor import Predictor
from covey.wire.answers import Findings
from covey.wire.instructions import TrainTurn
from covey.wire.messages import Order, Report

SPLIT = "train.method=split"
# Each half has its gradient clipped apart, and the back has no server momentum.
EXACT = "compression.ratio=1", "optimiser.clip=0", "aggregate.momentum=0", "optimiser.rate=0.01"


def fleet_of(logs, *settings, devices=3, architecture="cnn", rounds=3, **owner):
    job = make_job(*settings, devices=devices, architecture=architecture, rounds=rounds)
    fleet = Fleet(job, survey_every=owner.pop("survey_every", np.inf))
    for folder in sorted(logs.iterdir())[:devices]:
        fleet.add(folder.name, folder, **{"may_upload": True} | owner)
    return fleet


def whole(fleet):
    progress = fleet.core.run.rounds.progress
    return fleet.core.run.halves.joined(progress.revision, progress.head)


def cut(fleet):
    return cut_of(fleet.core.run.revisions.current.plan)


@pytest.mark.parametrize(
    ("architecture", "at", "settings"),
    [
        ("cnn", "conv2", ()),
        ("cnn", "conv1", ("optimiser.name=adam", "optimiser.rate=0.001")),
        ("mlp", None, ("optimiser.l2=0.01",)),
        ("lstm", None, ()),
        ("tcn", None, ()),
        ("transformer", None, ()),
        ("mlp", None, ("model.task=forecast", "data.target=flow")),
    ],
)
def test_lossless_with_one_device_it_is_whole_model_training(pump_logs, architecture, at, settings):
    shape = {"devices": 1, "architecture": architecture}
    plain = fleet_of(pump_logs, *EXACT, *settings, **shape).finish()
    where = [f"split.at={at}"] * bool(at)
    split = fleet_of(pump_logs, SPLIT, *EXACT, *settings, *where, **shape).finish()

    np.testing.assert_allclose(whole(split), plain.weights, atol=1e-5)
    assert 0 < len(split.weights) < len(plain.weights)
    ours, theirs = (each.core.run.rounds.progress.loss for each in (split, plain))
    assert ours == pytest.approx(theirs, abs=1e-5)
    ours, theirs = (each.core.run.releases.entries[1].metrics for each in (split, plain))
    assert ours == pytest.approx(theirs, abs=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_onnx_file_with_batch_norm_and_a_skip_is_cut_at_any_layer(pump_logs, tmp_path):
    import torch
    from torch import nn

    class Skip(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.norm = nn.Conv1d(2, 8, 3, padding=1), nn.BatchNorm1d(8)
            self.inner, self.head = nn.Conv1d(8, 8, 3, padding=1), nn.Linear(8, 3)

        def forward(self, x):
            x = self.norm(self.stem(x.transpose(1, 2)).relu())
            return self.head((x + self.inner(x).relu()).mean(2))

    torch.manual_seed(0)
    path = tmp_path / "skip.onnx"
    torch.onnx.export(Skip().eval(), (torch.zeros(1, 8, 2),), path, dynamo=False)
    keys, shape = (*EXACT, "model.normalise=true"), {"devices": 1, "architecture": str(path)}
    plain = fleet_of(pump_logs, *keys, **shape).finish()
    for at, width in {"stem": 64, "norm": 64, "/Relu_1": 8}.items():
        split = fleet_of(pump_logs, SPLIT, *keys, f'split.at="{at}"', **shape).finish()

        np.testing.assert_allclose(whole(split), plain.weights, atol=1e-5)
        assert cut(split).width == width


def test_the_release_is_one_whole_file_that_devices_serve(pump_logs):
    fleet = fleet_of(pump_logs, SPLIT, "split.at=conv1", rounds=10).finish()

    model = read_model(fleet.aggregator.records, fleet.status.release)
    onnx.checker.check_model(onnx.load_from_string(model))
    assert Predictor(model)(np.zeros((2, 8, 2), np.float32)).shape == (2, 3)
    assert {host.model for host in fleet.devices.values()} == {model}
    assert fleet.core.run.releases.live.metrics["accuracy"] > 0.9
    assert fleet.status.health == "ok"


def test_a_model_too_large_to_serve_is_gated_and_released_and_never_sent(pump_logs):
    fleet = fleet_of(pump_logs, SPLIT, "split.at=conv1", "split.device_mb=0.1").finish()

    assert fleet.status.release == 1
    assert "no device serves release 1" in fleet.alerts()["no_release"].text
    for host in fleet.devices.values():
        models = host.core.run.models
        assert {len(models.weights(each)) for each in models.ids} == {len(fleet.weights)}
        assert host.model is None

    job = fleet.core.run.settings.job
    fleet.apply(replace(job, split=replace(job.split, device_mb=32)))
    fleet.until(lambda: set(fleet.serving().values()) == {1})
    assert fleet.round == 3


def test_the_narrowest_cut_that_fits_is_chosen(pump_logs):
    roomy = cut(fleet_of(pump_logs, SPLIT, devices=1, rounds=1).finish())
    budget = f"split.device_mb={roomy.train_mb - 0.1}"
    tight = cut(fleet_of(pump_logs, SPLIT, budget, devices=1, rounds=1).finish())

    assert tight.width > roomy.width and tight.train_mb < roomy.train_mb


@pytest.mark.parametrize(("pipeline", "turns"), [(1, 13), (8, 3), (12, 2)])
def test_a_pipeline_pays_for_the_link_once_for_several_batches(pump_logs, pipeline, turns):
    settings = SPLIT, "train.steps=12", f"split.pipeline={pipeline}"
    fleet = fleet_of(pump_logs, *settings, devices=1, rounds=1).finish()

    orders = fleet.sent(Order)
    assert len({x.instruction.id for x in orders if isinstance(x.instruction, TrainTurn)}) == turns


def test_a_frozen_front_sends_its_activations_once_and_again_for_new_windows(tmp_path):
    log = write_log(tmp_path / "pump" / "log.csv")
    settings = SPLIT, 'model.freeze=["*", "!head"]', "train.interval=30", "release.every=99"
    fleet = fleet_of(tmp_path, *settings, devices=1, rounds=6, survey_every=10)

    def uploads():
        answers = {x.answer for x in fleet.sent(Report) if isinstance(x.answer, Findings)}
        return sum(not isinstance(x.payload, bytes) or len(x.payload) > 100 for x in answers)

    fleet.until(lambda: fleet.round == 3)
    assert uploads() == 1 and not len(fleet.weights)
    write_log(log.with_name("more.csv"), seed=5)
    fleet.until(lambda: fleet.round == 5)
    assert uploads() == 2
    assert fleet.finish().core.run.releases.live.metrics["accuracy"] > 0.8

    assert fleet.aggregator.store.names("activations/")
    fleet.control(Forget("pump"))
    assert not fleet.aggregator.store.names("activations/")


def test_no_activation_leaves_a_device_without_its_owners_consent(pump_logs):
    fleet = fleet_of(pump_logs, SPLIT, devices=2)
    fleet.add("shy", pump_logs / "pump-2")
    fleet.finish()

    assert not [each.answer for each in fleet.sent(Report, "shy") if each.answer]
    assert fleet.device("shy").reason == Code.NO_ACTIVATIONS.sentence
    assert fleet.serving()["shy"] == 1


def test_activations_that_wait_are_dropped_once_the_owner_withdraws_consent(pump_logs):
    fleet = fleet_of(pump_logs, SPLIT, "split.pipeline=1", devices=1, architecture="mlp")
    host = fleet.devices["pump-0"]
    fleet.world.lose = lambda address, said: isinstance(getattr(said, "answer", 0), Findings)
    fleet.until(lambda: isinstance(host.core.run.answer, Findings))
    host.identity, fleet.world.wire = dataclasses.replace(host.identity, may_upload=False), []
    host.start()
    fleet.wait(60)

    assert fleet.sent(Report) and not any(each.answer for each in fleet.sent(Report))


@pytest.mark.parametrize("who", ["aggregator", "pump-0"])
def test_a_restart_between_any_two_messages_changes_no_weight(pump_logs, who):
    settings = SPLIT, "split.pipeline=4", "optimiser.name=adam"
    calm = fleet_of(pump_logs, *settings, devices=1, rounds=2).finish()
    fleet = fleet_of(pump_logs, *settings, devices=1, rounds=2)
    host, seen = fleet.devices.get(who, fleet.aggregator), set()

    def is_news():
        return fleet.core.done or fleet.core.run.polls.by_id.keys() - seen

    while not fleet.core.done:
        fleet.until(is_news)
        seen.update(fleet.core.run.polls.by_id)
        fleet.wait(0.3 * (len(seen) % 3))
        host.start()

    assert len(seen) > 8
    np.testing.assert_array_equal(whole(fleet), whole(calm))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda sent, width: replace(sent, targets=np.full(256, 7, "<f4").tobytes()),
        lambda sent, width: replace(sent, targets=b""),
        lambda sent, width: replace(sent, blocks=[pack_matrix(np.ones((256, width - 1), "f4"), 5)]),
        lambda sent, width: replace(sent, blocks=[b"\0\0\1\0junk"]),
        lambda sent, width: replace(sent, batch_size=1),
        lambda sent, width: [*msgspec.structs.astuple(sent), msgspec.Raw(b"\x91" * 5000 + b"\0")],
    ],
)
def test_spoiled_activations_are_rejected_and_the_others_go_on(pump_logs, spoil):
    fleet = fleet_of(pump_logs, SPLIT, rounds=1)
    worker = fleet.devices["pump-0"].worker
    fit = worker._fit

    def spoiled(work):
        interim = fit(work)
        sent = spoil(msgspec.msgpack.decode(interim.payload, type=Activations), cut(fleet).width)
        return type(interim)(msgspec.msgpack.encode(sent), interim.memory)

    worker._fit = spoiled
    fleet.finish()

    assert "rejected" in fleet.device("pump-0").reason
    assert fleet.lineage[0].contributors == ["pump-1", "pump-2"]


def test_a_running_job_becomes_split_and_whole_again_and_keeps_what_it_learned(pump_logs):
    fleet = fleet_of(pump_logs, "aggregate.momentum=0").finish()
    plain, learned = fleet.core.run.settings.job, fleet.weights

    fleet.apply(make_job(SPLIT, architecture="cnn", rounds=3))
    fleet.until(lambda: fleet.core.run.revisions.current and cut(fleet))
    np.testing.assert_allclose(whole(fleet), learned, atol=1e-6)
    fleet.finish()
    assert fleet.core.run.releases.newest.metrics["accuracy"] > 0.8

    fleet.apply(plain)
    assert fleet.finish().round == 9 and len(fleet.weights) == len(learned)


def test_a_rollback_resets_both_halves(pump_logs):
    fleet = fleet_of(pump_logs, SPLIT, "release.every=1", "release.rule=always").finish()
    run = fleet.core.run

    assert fleet.control(Rollback(1, True)).fix is None
    np.testing.assert_array_equal(whole(fleet), run.history.weights(run.releases.live.weights))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (["privacy.secure_aggregation=true"], "privacy.secure_aggregation can't hide"),
        (["privacy.epsilon=4"], "privacy.epsilon can't hide"),
        (["aggregate.mode=async"], "only half of the model"),
        (["aggregate.rule=median"], "only half of the model"),
        (["model.task=anomaly"], "needs the window itself"),
        (['personal.layers=["head"]'], "needs the whole model"),
        (["train.method=local", "split.at=conv1"], 'train.method is not "split"'),
        (["model.architecture=logistic"], "no place to be split"),
        (["split.at=conv9"], "no such layer"),
        (["split.at=head"], "nothing would be left"),
        (["split.device_mb=0.01"], "no front of the model fits"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(settings, reason):
    with pytest.raises(InputError, match=reason):
        check_architecture(make_job(SPLIT, *settings, architecture="cnn"))
