import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support.fleet import Fleet
from support.gateways import GatewayHost
from support.logs import STATES, make_job
from support.plant import forest, make_pumps, nearest_mean_model, rows

from aggregator.controls import Pin, Rollback
from aggregator.monitoring.lineage import read_model
from covey.errors import InputError
from covey.evaluation import describe, job_of
from covey.predictor import Predictor

WINDOWS = (
    np.concatenate([rows(each, 400, 5)[:, :2] for each in STATES]).astype("f4").reshape(-1, 8, 2)
)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    make_pumps(folder := tmp_path_factory.mktemp("pumps"), rows=600)
    return folder


def accuracy(model):
    predictor = Predictor(model)
    said = [each["prediction"] for each in describe(predictor, job_of(predictor), WINDOWS)]
    return np.mean(np.array(said) == np.repeat(STATES, 50))


@pytest.mark.parametrize("through_a_gateway", [False, True])
def test_a_forest_goes_through_the_gate_and_the_canaries_and_can_be_rolled_back(
    logs, through_a_gateway
):
    fleet = Fleet(make_job('model.classes=["stall", "idle", "run"]', "train.steps=1", rounds=3))
    site = GatewayHost(fleet.aggregator, "depot") if through_a_gateway else None
    for folder in sorted(logs.iterdir()):
        fleet.add(folder.name, folder, site and site.token())
    first = fleet.finish().devices["pump-0"].model
    assert fleet.propose(forest(STATES)).facts == {"release": 2}
    fleet.aggregator.start()
    fleet.finish().wait(30)

    entry = fleet.lineage[-1]
    assert (entry.state, entry.proposed) == ("live", "model.onnx") and "on 3 of 3" in entry.evidence
    assert {host.model for host in fleet.devices.values()} == {read_model(fleet.aggregator.records)}
    onnx.checker.check_model(fleet.devices["pump-0"].model)
    assert accuracy(fleet.devices["pump-0"].model) > 0.97
    fleet.control(Rollback())
    fleet.wait(60)
    assert {host.model for host in fleet.devices.values()} == {first}


def test_a_worse_model_is_turned_away_and_its_number_is_never_used(logs):
    fleet = Fleet(make_job(), logs).finish()
    fleet.propose(nearest_mean_model(STATES, wrong=True))
    fleet.finish().propose(nearest_mean_model(STATES))
    assert [(x.release, x.state) for x in fleet.finish().lineage][1:] == [
        (2, "rejected"),
        (3, "live"),
    ]
    fleet.control(Pin())
    assert "covey unpin" in fleet.propose(nearest_mean_model(STATES)).fix


def test_an_int8_copy_of_the_live_release_ships_though_it_is_no_better(logs, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    fleet = Fleet(make_job(architecture="mlp", rounds=10), logs).finish()
    (tmp_path / "a.onnx").write_bytes(fleet.devices["pump-0"].model)
    quantize_dynamic(tmp_path / "a.onnx", tmp_path / "b.onnx")
    fleet.propose((tmp_path / "b.onnx").read_bytes())
    assert fleet.finish().serving()["pump-0"] == 2
    assert b"MatMulInteger" in fleet.devices["pump-0"].model


def test_a_serve_only_job_trains_nothing(logs):
    fleet = Fleet(make_job("train.serve_only=true"), logs).finish()
    assert "covey propose" in fleet.alerts()["no_release"].text
    fleet.propose(nearest_mean_model(STATES))
    assert (fleet.finish().round, fleet.status.health) == (0, "ok")
    assert accuracy(fleet.devices["pump-0"].model) > 0.97


def test_an_anomaly_score_gets_each_devices_own_threshold(logs):
    fleet = Fleet(
        make_job("model.task=anomaly", "release.rule=always", architecture=None), logs
    ).finish()
    fleet.propose(read_model(fleet.aggregator.records))
    fleet.finish().wait(30)
    thresholds = {Predictor(host.model).threshold for host in fleet.devices.values()}
    assert set(fleet.serving().values()) == {2} and len(thresholds) == 3


def hungry():
    """It makes 400 MB for each call."""
    size = helper.make_tensor("size", TensorProto.INT64, [2], [3, 33_000_000])
    model = onnx.load_from_string(nearest_mean_model(STATES))
    model.graph.initializer.append(size)
    model.graph.node.extend(
        [
            helper.make_node("ReduceSum", ["y"], ["one"], keepdims=0),
            helper.make_node("Cast", ["one"], ["single"], to=TensorProto.FLOAT),
            helper.make_node("Expand", ["single", "size"], ["large"]),
            helper.make_node("ReduceMin", ["large"], ["least"], keepdims=0),
            helper.make_node("Cast", ["least"], ["double"], to=TensorProto.DOUBLE),
            helper.make_node("Add", ["y", "double"], ["z"]),
        ]
    )
    model.graph.output[0].name = "z"
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("model", "setting", "cause"),
    [
        (lambda: b"PK\x03\x04 a pickle", "train.seed=0", "not a whole ONNX model"),
        (lambda: nearest_mean_model(STATES)[:-40], "train.seed=0", "not a whole ONNX model"),
        (lambda: nearest_mean_model(STATES, window=4), "train.seed=0", r"\[batch, 8, 2\]"),
        (lambda: nearest_mean_model(STATES[:2]), "train.seed=0", "gives 2 value"),
        (lambda: forest(("idle", "run", "cavitation")), "train.seed=0", "has the classes"),
        (hungry, "train.seed=0", "MB of memory"),
        (lambda: forest(STATES), "release.window_ms=1e-6", "ms for a window"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_before_any_device_sees_it(
    model, setting, cause, logs
):
    fleet = Fleet(make_job(setting, rounds=1), logs).finish()
    with pytest.raises(InputError, match=cause):
        fleet.propose(model())


def test_under_epsilon_no_proposal_ships_on_the_noisy_vote_alone(logs):
    settings = "privacy.epsilon=4", "release.rule=always", "release.every=2"
    settings += ("privacy.normalisation={flow = [12, 2], heat = [307, 14]}",)
    fleet = Fleet(make_job(*settings, f"privacy.classes={[*STATES]}", "train.interval=600"), logs)
    fleet.until(lambda: fleet.round == 1)
    fleet.propose(nearest_mean_model(STATES, wrong=True))
    fleet.wait(300)
    assert [each.state for each in fleet.lineage] == ["held"]
