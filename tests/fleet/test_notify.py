"""`covey notify`, with a real HTTP server and a real MLflow."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from support.logs import job_text
from support.processes import COVEY, covey_json, free_port, listening
from support.processes import covey as run_covey

import covey

NAME = "<!channel> & co"


@pytest.fixture
def hook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.heard += [message] * (server.status == 200)
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.heard, server.status = [], 200
        server.url = f"http://127.0.0.1:{server.server_port}/secret"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def trained(processes, logs, text):
    (job := processes.folder / "job.toml").write_text(text)
    token = processes.serve(job)
    for name, data in ((NAME, "pump-0"), ("pump-1", "pump-1")):
        processes.agent(name, logs / data, token)
    return job


def test_a_webhook_hears_each_change_once_and_after_its_own_outage(processes, pump_logs, hook):
    def heard():
        gists = [(each.get("kind", each["event"]), each["state"]) for each in hook.heard]
        hook.heard, hook.last = [], hook.heard
        return gists

    def catch_up(expect=0):
        words = "notify", "--state", processes.state, "--webhook", hook.url, "--once"
        return run_covey(*words, expect=expect).stderr

    job = trained(processes, pump_logs, job_text(devices=2) + "[release]\napproval = true\n")
    processes.until(lambda: (rollout := processes.status.rollout) and rollout.phase == "held")
    assert catch_up() and heard() == [("release", "held")]
    assert catch_up() and heard() == []

    run_covey("approve", "--state", processes.state)
    processes.until(lambda: processes.status.done)
    hook.status = 500
    assert "answers 500" in (said := catch_up(1)) and "secret" not in said
    hook.status = 200
    assert catch_up() and heard() == [("release", "live")]
    assert hook.last[0]["release"] == 1 and hook.last[0]["metrics"]["accuracy"] > 0.9
    assert hook.last[0]["fleet"]

    processes.start("notify", *COVEY, "notify", "--state", processes.state, COVEY_WEBHOOK=hook.url)
    processes.running[NAME].terminate()
    processes.until(lambda: hook.heard)
    assert heard() == [("silent_devices", "raised")] and hook.last[0]["devices"] == [NAME]
    assert "&lt;!channel&gt; &amp; co" in hook.last[0]["text"]
    processes.kill("aggregator")
    processes.until(lambda: hook.heard)
    assert heard() == [("not_running", "raised")]
    processes.serve(job)
    processes.start(NAME)
    processes.until(lambda: len(hook.heard) == 2)
    assert sorted(heard()) == [("not_running", "cleared"), ("silent_devices", "cleared")]


def test_bad_addresses_are_refused(processes, pump_logs):
    trained(processes, pump_logs, job_text())
    notify = "notify", "--state", processes.state, "--once"
    assert "nobody to notify" in run_covey(*notify, expect=2).stderr
    assert "not a URL" in run_covey(*notify, "--webhook", "ftp://x/y", expect=2).stderr
    assert "whole address" in run_covey(*notify, "--mlflow", "127.0.0.1:5000", expect=2).stderr
    absent = f"http://me:x@hunter2@127.0.0.1:{free_port()}"
    said = run_covey(*notify, "--mlflow", absent, expect=1).stderr
    assert "MLflow failed" in said and "hunter2" not in said


def test_mlflow_gets_rounds_releases_and_rehearsals(processes, pump_logs, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    import mlflow

    uri = f"http://127.0.0.1:{(port := free_port())}"
    flags = "--port", port, "--workers", 1, "--backend-store-uri", f"sqlite:///{tmp_path}/runs.db"
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    processes.start("mlflow", sys.executable, "-m", "mlflow", "server", *flags, **quiet)
    text = (
        job_text(devices=2).replace("pumps", "it's a/b") + '[release]\nevery = 2\nrule = "always"'
    )
    job = trained(processes, pump_logs, text)
    processes.until(lambda: processes.status.done and listening(port))
    notify, client = ("notify", "--state", processes.state, "--once"), mlflow.MlflowClient(uri, uri)
    numbers = [x["release"] for x in covey_json("releases", "--state", processes.state)["releases"]]

    def live():
        run_covey(*notify, "--mlflow", uri)
        return client.get_model_version_by_alias("it's a_b", "live")

    assert live().tags["covey.release"] == str(numbers[-1])
    run_covey("rollback", "--state", processes.state, numbers[0])
    version = live()
    assert version.tags["covey.release"] == str(numbers[0])
    experiment = client.get_experiment_by_name("it's a/b").experiment_id
    runs = {each.info.run_name: each for each in client.search_runs([experiment])}
    assert len(client.search_runs([experiment])) == len(runs) == 1 + len(numbers)
    losses = client.get_metric_history(runs["rounds"].info.run_id, "train_loss")
    assert [each.step for each in losses] == [1, 2, 3, 4]
    assert runs["release 1"].data.params["data.window"] == "8"

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    folder = client.download_artifacts(version.run_id, "model")
    lineage = covey_json("releases", "--state", processes.state)["releases"][0]
    assert (
        hashlib.sha256(Path(folder, "model.onnx").read_bytes()).hexdigest() == lineage["file_hash"]
    )
    windows = np.full((1, 8, 2), [10, 300], np.float32)
    assert mlflow.pyfunc.load_model(folder).predict(windows)["probabilities"].shape == (1, 3)

    report = covey.simulate(job, pump_logs, out=tmp_path / "out", processes=1, mlflow=uri)
    [run] = client.search_runs([experiment], "run_name = 'rehearsal'")
    assert run.data.metrics["accuracy"] == report.metrics["accuracy"]
    assert {each.path for each in client.list_artifacts(run.info.run_id)} == {
        "model",
        "report.html",
    }
