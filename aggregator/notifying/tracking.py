"""Logs a fleet's rounds and releases, or a rehearsal, to MLflow.

A job is an experiment and a registered model. MLflow's own records say what it has already, so
nothing is kept here.
"""

import contextlib
import logging
import math
import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from aggregator.audit import job_values
from aggregator.fleet.job_list import read_jobs
from aggregator.fleet.roster import FleetState
from aggregator.jobs.journal import read_rounds
from aggregator.jobs.records import Term
from aggregator.jobs.releases import ReleaseRecord, ReleaseStore
from aggregator.monitoring.lineage import read_model
from aggregator.remote import snapshot
from covey.errors import CoveyError, InputError
from covey.job import Job

_LONGEST_VALUE = 500
_ENVIRONMENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",  # A webhook waits meanwhile.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
Series = Mapping[str, Sequence[tuple[int, float | None]]]
"""Each metric's rounds and values."""


class Tracker:
    """Each method raises `CoveyError` if MLflow can't be reached, or refuses."""

    def __init__(self, uri: str) -> None:
        if not re.match(r"[a-z][\w+]*://|databricks$", uri):
            raise InputError("--mlflow needs a whole address", "Give one like http://HOST:5000.")
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # Read as it is imported.
        os.environ.update(
            _ENVIRONMENT | {k: os.environ[k] for k in _ENVIRONMENT if k in os.environ}
        )
        import mlflow.onnx

        logging.getLogger("mlflow").setLevel(logging.ERROR)
        self._mlflow, self._sent = mlflow, dict[object, object]()
        with self._errors():
            self._client = mlflow.MlflowClient(uri, uri)
            self._client.search_experiments(max_results=1)

    def log_rehearsal(
        self, job: Job, scores: Mapping[str, float], series: Series, model: Path, page: Path
    ) -> None:
        with self._errors():
            run = self._client.create_run(self._experiment(job.name), run_name="rehearsal").info
            last = max((round for each in series.values() for round, _ in each), default=0)
            self._log(run.run_id, {**series, **{k: [(last, x)] for k, x in scores.items()}}, job)
            self._log_model(run.run_id, model.read_bytes())
            self._client.log_artifact(run.run_id, str(page))
            self._client.set_terminated(run.run_id)

    def catch_up(self, folder: Path) -> None:
        """One run has a job's rounds. Each release is a run of its own, and a model version."""
        with snapshot(folder) as fleet:
            name, jobs = fleet.need("fleet", FleetState).id, []
            for each in read_jobs(fleet):
                records = each.records(fleet)
                term, store = records.get("term", Term) or Term(), ReleaseStore(records)
                jobs.append((each, records.need("job", Job), term, read_rounds(records), store))
        for listed, job, term, rounds, store in jobs:
            key = f"{name}/{listed.number}"
            with self._errors():
                if rounds and self._sent.get(key) != rounds[-1].round:
                    run = self._run(job.name, key, "rounds")
                    self._log_rounds(run, [x for x in rounds if x.round > _last_round(run)])
                    self._sent[key] = rounds[-1].round
                for entry in (x for x in store.entries.values() if x.release):
                    if self._sent.get((key, entry.number)) == entry.state:
                        continue
                    run = self._run(job.name, f"{key}/{entry.number}", f"release {entry.number}")
                    if "covey.version" not in run.data.tags:
                        with snapshot(folder) as fleet:
                            model = read_model(listed.records(fleet), entry.number)
                        settings = job if entry.revision_number == term.revision else None
                        run = self._register(run.info.run_id, job.name, entry, model, settings)
                    self._mark(run, job.name, entry)
                    self._sent[key, entry.number] = entry.state

    def _log_rounds(self, run: Any, rounds: Sequence[Any]) -> None:
        series: Series = {
            "train_loss": [(x.round, x.loss) for x in rounds],
            "merged": [(x.round, x.merged) for x in rounds],
            "megabytes": [(x.round, x.spent / 1e6) for x in rounds],
            "round": [(x.round, x.round) for x in rounds],  # Last, as it says how far it got.
        }
        self._log(run.info.run_id, series)

    def _register(
        self, run_id: str, name: str, entry: ReleaseRecord, model: bytes, job: Job | None
    ) -> Any:
        client, registered = self._client, _model_name(name)
        self._log(run_id, {key: [(entry.round, x)] for key, x in entry.metrics.items()}, job)
        source = self._log_model(run_id, model)
        try:
            client.create_registered_model(registered)
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        tags = {"covey.release": entry.number, "covey.revision": entry.revision_number}
        tags |= {"covey.cohort": entry.cohort} if entry.cohort else {}  # type: ignore[dict-item]
        version = client.create_model_version(registered, source, run_id, tags=tags).version
        client.set_tag(run_id, "covey.version", version)
        client.set_terminated(run_id)
        return client.get_run(run_id)

    def _mark(self, run: Any, name: str, entry: ReleaseRecord) -> None:
        registered, version = _model_name(name), run.data.tags["covey.version"]
        self._client.set_model_version_tag(registered, version, "covey.state", entry.state)
        if entry.state == "live" and not entry.cohort:
            self._client.set_registered_model_alias(registered, "live", version)

    def _experiment(self, name: str) -> str:
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))

    def _run(self, job: str, key: str, title: str) -> Any:
        experiment = self._experiment(job)
        found = self._client.search_runs([experiment], f"tags.`covey.id` = '{key}'", max_results=1)
        return (
            found[0]
            if found
            else self._client.create_run(experiment, None, {"covey.id": key}, title)
        )

    def _log(self, run_id: str, series: Series, job: Job | None = None) -> None:
        entities, now = self._mlflow.entities, round(1000 * time.time())
        metrics = [
            entities.Metric(re.sub(r"[^\w./ -]", "_", name), value, now, step)
            for name, points in series.items()
            for step, value in points
            if value is not None and math.isfinite(value)
        ]
        values = job_values(job).items() if job else ()
        params = [entities.Param(key, str(value)[:_LONGEST_VALUE]) for key, value in values]
        self._client.log_batch(run_id, metrics, params)

    def _log_model(self, run_id: str, model: bytes) -> str:
        """Returns its address."""
        import onnx

        with tempfile.TemporaryDirectory(prefix="covey-") as scratch:
            self._mlflow.onnx.save_model(
                onnx.load_from_string(model),
                folder := f"{scratch}/model",
                pip_requirements=["onnx", "onnxruntime"],
                onnx_execution_providers=["CPUExecutionProvider"],
                save_as_external_data=False,
            )
            Path(folder, "model.onnx").write_bytes(model)  # The very file, with its signed hash.
            self._client.log_artifacts(run_id, folder, "model")
        return f"{self._client.get_run(run_id).info.artifact_uri}/model"

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (self._mlflow.MlflowException, OSError) as error:
            said = re.sub(r"//[^/\s]*@", "//", " ".join(str(error).split()))  # Less any login.
            raise CoveyError(f"MLflow failed: {said:.300}", "Check --mlflow.") from None


def _last_round(run: Any) -> float:
    return float(run.data.metrics.get("round", 0))


def _model_name(job: str) -> str:
    return re.sub(r"[/:]", "_", job)
