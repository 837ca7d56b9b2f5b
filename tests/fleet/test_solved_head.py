"""Ridge regression on a model's last layer, through the whole fleet."""

import numpy as np
import onnx
import pytest
import torch
from plans import named
from sklearn.linear_model import Ridge
from support.fleet import Fleet
from support.gateways import GatewayHost
from support.logs import STATES, make_job, write_fleet, write_log

import covey
from aggregator.controls import Revoke
from aggregator.core import Edited
from aggregator.monitoring.lineage import read_model
from covey.algorithms import ALGORITHMS
from covey.compiler.plan import check_architecture
from covey.datasets import open_dataset
from covey.errors import InputError
from covey.evaluation import evaluate
from covey.plan import Trainer
from covey.predictor import Predictor
from covey.solver.gram import from_triangle
from covey.wire.answers import Findings
from covey.wire.instructions import Query
from covey.wire.messages import Order, Report

EXACT = "compression.ratio=1", "optimiser.l2=0.01"
FLIPPED = STATES[1:] + STATES[:1]
REGRESS = "model.task=regress", "data.channels=['flow']", "data.target=heat"


def job(*settings, rounds=1, devices=3, architecture="features"):
    return make_job(
        "train.method=ridge", *settings, rounds=rounds, devices=devices, architecture=architecture
    )


@pytest.fixture(scope="module")
def six(tmp_path_factory):
    return write_fleet(tmp_path_factory.mktemp("six"), 6)


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return write_log(tmp_path_factory.mktemp("unseen") / "log.csv", 99, rows=400)


def scored(fleet, log):
    settings = fleet.aggregator.job
    test = open_dataset(log, settings, held_out=0).train
    return evaluate(Predictor(read_model(fleet.aggregator.records)), settings, test)


def pooled(fleet, logs):
    """The head's weights by name, and every device's standardised features and targets."""
    plan, sets = fleet.core.run.revisions.first.plan, []
    tensors = named(plan, fleet.weights)
    for folder in sorted(logs.iterdir()):
        train = open_dataset(folder, fleet.aggregator.job).train
        x = np.float64(Trainer(plan).features(fleet.weights)(train.take(np.arange(len(train)))))
        sets.append((x, train.targets))
    x, y = map(np.concatenate, zip(*sets, strict=True))
    return tensors, x * np.exp(tensors["standardise1.log_gain"]) + tensors["standardise1.shift"], y


def assert_is_scikit_learns(fleet, logs, weights=(1, 1, 1)):
    """But for the calibration, which mixes the classes' columns."""
    tensors, z, y = pooled(fleet, logs)
    each = np.take(weights, y)

    theirs = Ridge(each.sum() * 0.01 / 2).fit(z, np.eye(3)[y], each).coef_.T

    mixing = np.linalg.lstsq(theirs, tensors["head.weight"], rcond=1e-6)[0]
    undone = tensors["head.weight"] @ np.linalg.pinv(mixing, 1e-6)
    np.testing.assert_allclose(undone, theirs, atol=1e-5)


def sums_sent(fleet, name):
    answers = (each.answer for each in fleet.sent(Report, name))
    return list({each.id: each for each in answers if isinstance(each, Findings)}.values())


def test_the_head_for_values_is_scikit_learns_on_the_pooled_features(pump_logs):
    fleet = Fleet(job(*EXACT, *REGRESS, "release.rule=always"), pump_logs).finish()
    (tensors, z, y), profile = pooled(fleet, pump_logs), fleet.core.run.revisions.first.profile

    theirs = Ridge(len(z) * 0.01 / 2).fit(z, (y - profile.target_mean) / profile.target_scale)

    np.testing.assert_allclose([z.mean(0), z.std(0) - 1], 0, atol=1e-5)
    np.testing.assert_allclose(tensors["head.weight"].ravel(), theirs.coef_.ravel(), atol=1e-5)
    np.testing.assert_allclose(tensors["head.bias"], theirs.intercept_, atol=1e-5)


@pytest.mark.parametrize("weights", [(1, 1, 1), (1, 0.5, 20)])
def test_the_head_for_classes_is_scikit_learns_before_its_calibration(weights, pump_logs):
    given = ", ".join(f"{name} = {each}" for name, each in zip(STATES, weights, strict=True))
    fleet = Fleet(job(*EXACT, f"model.class_weights={{{given}}}"), pump_logs).finish()

    assert_is_scikit_learns(fleet, pump_logs, weights)


def test_a_class_that_weighs_more_is_missed_less(tmp_path):
    logs, test = write_fleet(tmp_path / "logs", noise=5), write_log(tmp_path / "t.csv", 9, noise=5)
    windows = open_dataset(test, job(), held_out=0).train

    def stalls(*settings):
        fleet = Fleet(job("release.rule=always", *settings), logs).finish()
        model = Predictor(read_model(fleet.aggregator.records))
        return (model(windows.take(np.flatnonzero(windows.targets == 2))).argmax(1) == 2).mean()

    assert stalls("model.class_weights={stall = 10}") > stalls() + 0.15


@pytest.mark.parametrize("budget", [500, 2000])
def test_sums_fit_a_byte_budget_and_the_file_is_plain_onnx(budget, pump_logs, unseen):
    fleet = Fleet(job(f"compression.update_bytes={budget}"), pump_logs).finish()

    [sent] = sums_sent(fleet, "pump-0")
    assert 0.8 * budget < len(sent.payload) <= budget and scored(fleet, unseen)["accuracy"] > 0.95
    model = onnx.load_from_string(read_model(fleet.aggregator.records))
    onnx.checker.check_model(model, full_check=True)
    assert [each.name for each in model.graph.output] == ["probabilities"]


def test_how_classes_are_spread_over_devices_makes_no_difference(tmp_path, unseen):
    for index, state in enumerate(STATES * 2):
        labels = [name if name == state else "" for name in STATES]
        write_log(tmp_path / f"pump-{index}" / "log.csv", index, labels=labels)

    fleet = Fleet(job(devices=6), tmp_path).finish()

    assert scored(fleet, unseen)["accuracy"] > 0.95
    assert not any(each.reason for each in fleet.status.devices)


def test_a_forecast_is_solved_for_any_architecture(pump_logs, unseen):
    settings = "model.task=forecast", "data.target=flow"
    fleet = Fleet(job(*settings, architecture="autoregressive"), pump_logs).finish()

    assert scored(fleet, unseen)["skill"] > 0.2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("last", ["features", "other classes"])
def test_a_users_trunk_stays_frozen_under_a_solved_head(last, pump_logs, unseen, tmp_path):
    torch.manual_seed(0)
    nn = torch.nn
    top = [nn.Linear(40, 7), nn.Softmax(1)] * (last == "other classes")
    trunk = nn.Sequential(nn.Flatten(), nn.Linear(16, 40), nn.Tanh(), *top).eval()
    torch.onnx.export(trunk, (torch.zeros(1, 8, 2),), tmp_path / "trunk.onnx", dynamo=False)

    fleet = Fleet(job(architecture=tmp_path / "trunk.onnx"), pump_logs).finish()

    assert [x.shape for x in fleet.core.run.revisions.first.plan.tensors] == [(40, 3), (3,)]
    assert scored(fleet, unseen)["accuracy"] > 0.95


@pytest.mark.parametrize("first", ["cnn", "features"])
def test_a_trained_release_gets_a_head_for_new_classes(first, pump_logs, tmp_path):
    trained = Fleet(make_job(architecture=first), pump_logs).finish()
    (tmp_path / "release.onnx").write_bytes(read_model(trained.aggregator.records))
    logs = write_fleet(tmp_path / "logs", labels=("off", "on", "off"))

    fleet = Fleet(job(architecture=tmp_path / "release.onnx"), logs).finish()

    assert fleet.core.run.revisions.first.profile.classes == ("off", "on")
    assert (
        scored(fleet, write_log(tmp_path / "t.csv", 9, labels=("off", "on", "off")))["accuracy"]
        > 0.9
    )


def test_masked_sums_give_the_same_head(six):
    plain = Fleet(job(*EXACT, devices=6), six).finish()
    masked = Fleet(job(*EXACT, "privacy.secure_aggregation=true", devices=6), six).finish()

    x = open_dataset(six / "pump-0", job()).held_out.take(np.arange(30))
    said = [Predictor(read_model(each.aggregator.records))(x) for each in (plain, masked)]
    assert (said[0].argmax(1) == said[1].argmax(1)).all()
    assert not masked.aggregator.records.names("contribution/")


@pytest.mark.parametrize("masks", [False, True])
def test_under_epsilon_five_noisy_sums_spend_the_budget_once(masks, six, unseen, tmp_path):
    settings = {"privacy.epsilon": 100, "privacy.secure_aggregation": masks, "train.rounds": 3}
    settings |= {
        "privacy.classes": STATES,
        "privacy.normalisation": {"flow": [12, 2], "heat": [307, 14]},
    }
    table = {"name": "p", "model": {"task": "classify", "architecture": "features"}}
    table["data"] = {"channels": ["flow", "heat"], "target": "state", "window": 8}

    report = covey.simulate(
        table,
        six,
        test=unseen,
        out=tmp_path,
        settings=settings,
        devices=30 if masks else 150,
        processes=1,
    )

    assert report.rounds == 1 and report.metrics["accuracy"] > 0.9
    assert 90 < report.privacy.spent <= 100


def test_the_noise_is_what_the_ledger_says(six):
    settings = "privacy.epsilon=1", f"privacy.classes={list(STATES)}", "release.rule=always"
    units = "privacy.normalisation={flow = [12, 2], heat = [307, 14]}"
    fleet = Fleet(job(*settings, units, devices=6), six)
    stages, noises = fleet.core.run.polls.stages.__class__.__mro__[1], []
    sums = stages.sums

    def watched(self, poll):
        noises.append(next(sums(self, poll)))
        return iter(noises[-1:])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stages, "sums", watched)
        fleet.finish()

    assert sum(each[0] ** -2 for each in noises) == pytest.approx(3.7306**-2, rel=0.01)
    assert noises[-1][1:].std() == pytest.approx(noises[-1][0], rel=0.1)


def test_a_lone_window_is_not_in_the_sums(pump_logs, tmp_path):
    log = write_log(tmp_path / "log.csv", labels=("idle", "run", ""))
    with log.open("a") as file:
        file.writelines(f"{100 + n / 10},{14 + n / 7},301.5,stall\n" for n in range(8))
    fleet = Fleet(job(*EXACT, devices=4), pump_logs)
    fleet.add("lone", log)
    revision = fleet.finish().core.run.revisions.first
    query = next(x.instruction for x in fleet.sent(Order) if isinstance(x.instruction, Query))
    payload = fleet.aggregator.records.need_bytes(f"contribution/{fleet.address('lone')}")

    sums = from_triangle(ALGORITHMS["ridge"].read(payload, query, revision)[1:])

    train = open_dataset(log, job()).train
    x = Trainer(revision.plan).features(fleet.weights)(train.take(np.arange(len(train))))
    gaps = (sums[3, 4:] - x[train.targets == 2][0]) / x[train.targets == 0].std(0)
    assert sums[0, 3] == 1 and np.median(np.abs(gaps)) > 0.4


class TestAnEndlessJob:
    @pytest.fixture
    def fleet(self, tmp_path):
        self.logs = write_fleet(tmp_path / "logs", 5)
        fleet = Fleet(job(*EXACT, rounds=0, devices=5), self.logs)
        fleet.until(lambda: fleet.status.release)
        return fleet

    def look(self, fleet, name):
        fleet.devices[name].start()
        fleet.wait(120)

    def test_it_rests_until_data_changes_and_then_asks_only_that_device(self, fleet):
        fleet.aggregator.start()
        self.look(fleet, "pump-0")
        assert fleet.round == 1 and not fleet.status.done

        write_log(self.logs / "pump-0" / "later.csv", 77, rows=300)
        self.look(fleet, "pump-0")

        assert fleet.round == 2
        assert [len(sums_sent(fleet, f"pump-{n}")) for n in range(5)] == [2, 1, 1, 1, 1]
        assert_is_scikit_learns(fleet, self.logs)

    def test_a_new_device_costs_a_message_each_way_and_leaves_no_trace(self, fleet, tmp_path):
        before = fleet.weights
        fleet.add("new", write_log(tmp_path / "new.csv", 8, noise=1))
        fleet.wait(120)
        orders = [x for x in fleet.sent(Order) if isinstance(x.instruction, Query)]
        assert (fleet.round, len({x.instruction.id for x in orders[5:]}), len(orders)) == (2, 1, 6)
        assert len(sums_sent(fleet, "new")) == 1 and np.abs(fleet.weights - before).max() > 0.01

        fleet.control(Revoke("new"))
        fleet.wait(120)

        assert fleet.round == 3
        np.testing.assert_allclose(fleet.weights, before, atol=1e-6)

    def test_a_mislabelled_device_is_named_until_it_is_mended(self, fleet, tmp_path):
        before, log = fleet.weights, write_log(tmp_path / "bad.csv", 8, labels=FLIPPED)
        fleet.add("bad", log)
        fleet.wait(120)
        assert fleet.device("bad").state == "failing"
        assert "labels contradict" in fleet.device("bad").reason
        np.testing.assert_allclose(fleet.weights, before, atol=1e-6)

        write_log(log, 8)
        self.look(fleet, "bad")

        assert [each.reason for each in fleet.status.devices] == [None] * 6


def test_absurd_sums_are_left_out_and_a_bad_device_is_no_canary(six, unseen, tmp_path):
    fleet = Fleet(job("release.stages=[0.6]", devices=8), six)
    fleet.add("flipped", write_log(tmp_path / "log.csv", 8, labels=FLIPPED))
    host = fleet.add("absurd", six / "pump-0")
    host.worker._runtime = type(host.worker._runtime)()
    trainer = host.worker._runtime.trainer

    def magnified(plan):
        own = trainer(plan)
        own.features = lambda weights: lambda x: Trainer(plan).features(weights)(x) * 1e6
        return own

    host.worker._runtime.trainer = magnified
    fleet.finish()

    reasons = {each.id: each.reason for each in fleet.status.devices if each.reason}
    assert reasons.keys() == {"absurd", "flipped"} and "absurdly large" in reasons["absurd"]
    assert scored(fleet, unseen)["accuracy"] > 0.95


def test_a_site_keeps_its_devices_sums_and_names_its_own_bad_one(six, tmp_path):
    fleet = Fleet(job(*EXACT, rounds=0, devices=6))
    depot = GatewayHost(fleet.aggregator, "depot")
    for folder in sorted(six.iterdir()):
        fleet.add(folder.name, folder, depot.token())
    fleet.until(lambda: fleet.status.release)
    fleet.wait(60)
    before = fleet.weights
    assert fleet.round == 1

    fleet.add("bad", write_log(tmp_path / "bad.csv", 8, labels=FLIPPED), depot.token())
    fleet.wait(120)
    assert fleet.round == 2 and any("bad: its labels" in each for each in depot.notices)
    np.testing.assert_allclose(fleet.weights, before, atol=1e-6)
    fleet.add("good", write_log(tmp_path / "good.csv", 9, noise=1), depot.token())
    fleet.wait(120)

    assert fleet.round == 3 and np.abs(fleet.weights - before).max() > 0.01
    assert len(sums_sent(fleet, "pump-0")) == 1


def test_rounds_that_would_change_nothing_are_not_run(pump_logs):
    fleet = Fleet(job("release.every=10", rounds=60), pump_logs).finish()

    assert (fleet.round, fleet.status.release) == (1, 1)


@pytest.mark.parametrize(
    ("architecture", "more"),
    [
        ("features", "model.options.width=8"),
        ("cnn", "train.seed=1"),
        ("mlp", "aggregate.mode=async"),
    ],
)
def test_gradient_rounds_start_from_the_solved_head(architecture, more, pump_logs, unseen):
    settings = "train.warm_start=true", "train.method=local", "release.every=1", more
    fleet = Fleet(make_job(*settings, architecture=architecture), pump_logs)
    fleet.until(lambda: fleet.round == 1)
    solved = fleet.weights

    fleet.finish()

    assert fleet.round == 4 and fleet.lineage[0].metrics["accuracy"] > 0.9
    assert scored(fleet, unseen)["accuracy"] > 0.9
    plan = fleet.core.run.revisions.first.plan
    before, after = named(plan, solved), named(plan, fleet.weights)
    still = {name for name in before if (before[name] == after[name]).all()}
    assert {name for name in before if name.startswith("standardise")} <= still
    assert not [name for name in still if name.endswith(".weight")]


def test_a_fixed_front_end_is_computed_once_for_each_window(pump_logs, monkeypatch):
    from onnxruntime import InferenceSession

    run, seen = InferenceSession.run, []

    def counted(self, outputs, feed):
        seen.extend(feed["windows"] if outputs == ["features"] else ())
        return run(self, outputs, feed)

    monkeypatch.setattr(InferenceSession, "run", counted)
    fleet = Fleet(make_job("train.method=local", architecture="features"), pump_logs).finish()

    assert len(seen) == sum(each.windows for each in fleet.status.devices)


def test_a_standardise_layer_that_nothing_would_set_is_refused(pump_logs, tmp_path):
    settings = "train.method=local", "train.warm_start=false"
    with pytest.raises(InputError, match="only ridge regression's sums can set"):
        check_architecture(make_job(*settings, architecture="features"))
    with pytest.raises(InputError, match="only ridge regression's sums can set"):
        Fleet(make_job(*settings, architecture="features"), pump_logs).finish()


def test_patience_ends_a_job_whose_candidates_keep_losing(tmp_path):
    logs = write_fleet(tmp_path, noise=50)
    settings = "train.patience=3", "release.every=2"
    fleet = Fleet(make_job(*settings, rounds=0), logs).finish()
    assert [each.state for each in fleet.lineage] == ["rejected"] * 3
    assert "train.patience" in " ".join(fleet.status.notes)
    stopped = fleet.round
    fleet.aggregator.start()
    fleet.wait(60)
    assert fleet.round == stopped

    fleet.aggregator.feed(Edited(make_job(*settings, "optimiser.rate=0.01", rounds=0)))
    fleet.finish()

    assert len(fleet.lineage) == 6


def test_devices_are_chosen_by_name_or_tag(six):
    fleet = Fleet(make_job('train.devices=["city=a", "pump-1", "!pump-[4]"]'))
    for index, folder in enumerate(sorted(six.iterdir())):
        fleet.add(folder.name, folder, tags={"city": "ab"[index % 2]})
    fleet.finish()

    assert [each.updates["merged"] for each in fleet.status.devices] == [4, 4, 4, 0, 0, 0]
    assert set(fleet.serving().values()) == {1} and "train.devices" in fleet.device("pump-3").reason


def test_too_many_features_are_refused_before_any_device_joins():
    with pytest.raises(InputError, match="grow with the square"):
        check_architecture(
            make_job("train.method=ridge", "data.window=2000", architecture="linear")
        )
