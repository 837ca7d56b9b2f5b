"""Federated k-means, against scikit-learn on the pooled windows."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from sklearn import metrics
from sklearn.cluster import KMeans
from support.fleet import Fleet
from support.logs import job_text, make_job, write_fleet, write_log
from support.processes import covey_json

from aggregator.monitoring.lineage import read_model
from covey.datasets import open_dataset
from covey.errors import InputError
from covey.evaluation import describe, job_of
from covey.job_file import parse_job
from covey.predictor import Predictor
from simulations.rehearsal import simulate


def cluster_job(*settings):
    data = {"channels": ["flow", "heat"], "window": 8, "stride": 4}
    return parse_job({"name": "pumps", "data": data, "model": {"task": "cluster"}}, settings)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return write_fleet(tmp_path_factory.mktemp("fleet"), noise=0.2)


def pooled(logs, job):
    parts = [open_dataset(each, job).train for each in sorted(logs.iterdir())]
    return np.concatenate([each.take(np.arange(len(each))) for each in parts])


def summaries(windows):
    return np.stack([windows.mean(1, float), windows.std(1, float)], 1)


def centres_in(model):
    [tensor] = [x for x in onnx.load_from_string(model).graph.initializer if x.name == "centres"]
    return onnx.numpy_helper.to_array(tensor)


@pytest.mark.parametrize(
    "setting",
    [
        "cluster.features=summary",
        "cluster.features=raw",
        "model.normalise=false",
        "privacy.secure_aggregation=true",
    ],
)
def test_it_matches_scikit_learn_from_the_same_start_across_restarts(logs, setting, monkeypatch):
    # With groups of one window, and no limit on a device's share, it is Lloyd's algorithm itself.
    monkeypatch.setattr("covey.least_counts.LEAST_WINDOWS", 1)
    monkeypatch.setattr("covey.algorithms.kmeans._MOST_SHARE", 1.001)
    windows = pooled(logs, cluster_job())
    points = summaries(windows) if "raw" not in setting else windows.astype(float)
    start = points[[0, 3, 50, 200]].reshape(4, -1)
    fleet = Fleet(cluster_job(f"cluster.centres={start.tolist()}", "train.rounds=8", setting), logs)

    fleet.until(lambda: fleet.round == 3)
    fleet.aggregator.start()
    fleet.devices["pump-1"].start()
    model = read_model(fleet.finish().aggregator.records)

    scale = (
        np.tile(Predictor(model).profile.scale, points.shape[1])
        if "normalise" not in setting
        else 1
    )
    points = points.reshape(len(points), -1) / scale
    theirs = KMeans(4, init=start / scale, n_init=1, max_iter=8, tol=0).fit(points)
    assert theirs.n_iter_ > 3
    ours = centres_in(model).reshape(4, -1) / scale
    np.testing.assert_allclose(ours, theirs.cluster_centers_, rtol=1e-5, atol=1e-5)
    assert (Predictor(model)(windows).argmax(1) == theirs.labels_).all()


def test_with_only_the_task_set_it_starts_about_as_well_as_k_means_plus_plus(logs, tmp_path):
    job = cluster_job()

    report = simulate(job, logs, tmp_path)

    onnx.checker.check_model(report.model, full_check=True)
    session, windows = onnxruntime.InferenceSession(report.model), pooled(logs, job)
    nearness = session.run(None, {"windows": windows})[0]
    names = json.loads(session.get_modelmeta().custom_metadata_map["covey.classes"])
    assert report.release and len(names) == 8 == len(set(nearness.argmax(1)))
    model = Predictor.from_file(tmp_path / "model.onnx")
    points = (summaries(windows) / model.profile.scale).reshape(len(windows), -1)
    # A device's few windows that straddle two states are too few to be given a centre.
    steady = (
        np.concatenate([open_dataset(each, job).train.starts for each in sorted(logs.iterdir())])
        % 200
        <= 192
    )
    theirs = np.median(
        [KMeans(8, random_state=seed).fit(points[steady]).inertia_ for seed in range(5)]
    )
    assert 0.8 * theirs < -2 * nearness.max(1)[steady].sum() < 1.3 * theirs
    said = describe(model, job_of(model), windows)
    assert [each["prediction"] for each in said] == [names[at] for at in nearness.argmax(1)]
    np.testing.assert_allclose([each["distance"] ** 2 for each in said], -nearness.max(1), 1e-5)


def test_labels_only_score_the_clusters(logs, tmp_path):
    test = write_log(tmp_path / "test.csv", 9, labels=("idle", "", "stall"))

    labelled = simulate(cluster_job("cluster.k=3", "data.target=state"), logs, tmp_path / "a", test)
    plain = simulate(cluster_job("cluster.k=3"), logs, tmp_path / "b", test)

    windows = open_dataset(test, cluster_job(), held_out=0).train
    said = Predictor.from_file(tmp_path / "a" / "model.onnx")(windows.take(np.arange(149))).argmax(
        1
    )
    truth = (windows.starts + 7) // 200
    said, truth = said[truth != 1], truth[truth != 1]
    table = metrics.cluster.contingency_matrix(truth, said)
    assert labelled.metrics == pytest.approx(
        plain.metrics
        | {
            "nmi": metrics.normalized_mutual_info_score(truth, said),
            "purity": table.max(0).sum() / table.sum(),
        }
    )
    assert labelled.metrics["purity"] > 0.95


def test_a_centre_that_no_window_is_near_is_moved_to_where_it_is_needed(logs):
    job = cluster_job("cluster.centres=[[12, 300, 1, 5], [1e6, 0, 0, 0], [-1e6, 0, 0, 0]]")

    model = read_model(Fleet(job, logs).finish().aggregator.records)

    np.testing.assert_allclose(np.sort(centres_in(model)[:, 0, 0]), [10, 12, 14], atol=0.2)


def test_fewer_states_than_clusters_leave_the_rest_unused_and_an_error_code_drags_none(tmp_path):
    for device in range(6):
        rows = np.tile(np.repeat([[1.0, 5.0], [3.0, 9.0]], 40, 0), (5, 1))
        rows[0, 0] = 1e30 if device == 0 else rows[0, 0]
        np.savetxt(tmp_path / f"{device}.csv", rows, "%g", ",", header="flow,heat", comments="")

    fleet = Fleet(cluster_job("data.stride=8", "train.rounds=6"), tmp_path).finish()

    model = read_model(fleet.aggregator.records)
    used = np.unique(Predictor(model)(np.float32(rows.reshape(-1, 8, 2))).argmax(1))
    assert sorted(centres_in(model)[used, 0].round(4).tolist()) == [[1, 5], [3, 9]]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("model.architecture=cnn", "no architecture"),
        ("optimiser.rate=0.1", "no steps"),
        ("aggregate.mode=async", "plain sums"),
        ("cluster.centres=[[1, 2, 3, 4]]", "1 of 2 centres"),
        ("cluster.centres=[[1, 2], [3, 4]]", "must have 4 numbers"),
        ("cluster.centres=[[1, 2, 3, nan], [1, 2, 3, 4]]", "cluster.centres"),
        ('personal.layers=["*"]', "known answers"),
    ],
)
def test_what_k_means_cannot_use_is_refused(setting, words):
    with pytest.raises(InputError, match=words):
        cluster_job(setting)


def test_another_task_takes_no_cluster_section():
    with pytest.raises(InputError, match=r"\[cluster\] is set"):
        make_job("cluster.k=3")


def test_real_processes_cluster_over_mqtt_and_the_agent_serves_the_export(
    processes, logs, tmp_path
):
    text = job_text(12, 1).replace("classify", "cluster").replace('architecture = "logistic"', "")
    (tmp_path / "job.toml").write_text(text + "[cluster]\nk = 3\n")
    broker = f"mqtt://127.0.0.1:{processes.mosquitto()}"
    processes.agent(
        "pump", logs / "pump-0", processes.serve(tmp_path / "job.toml", "--broker", broker)
    )

    processes.says("pump", "serving release 1")

    scored = covey_json("evaluate", tmp_path / "pump" / "model.onnx", logs / "pump-1")
    assert scored["metrics"]["purity"] > 0.95
