"""A sweep's trials: train without a fold of the devices, score on that fold, and log it."""

import hashlib
import math
import os
import random
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from aggregator.monitoring.status import read_status
from covey.compiler.architecture import load_network
from covey.compiler.report import memory_needed
from covey.data.view import MemoryTable
from covey.errors import CoveyError, InputError
from covey.evaluation import evaluate
from covey.outputs import check_log
from covey.predictor import Predictor
from covey.revision import FIRST
from covey.version import VERSION
from simulations.engine.run import running
from simulations.fleet.corpus import DataSource
from simulations.fleet.scenario import Scenario
from simulations.fleet.splits import Partition, Split
from simulations.job_source import JobBundle
from simulations.report.measures import final_model
from simulations.studies.recipes import for_fleet_of

_LINE_START = re.compile(rb'^\{"key":"[0-9a-f]{32}","settings"')


class TrialResult(msgspec.Struct, frozen=True):
    """A trial's scores and traffic, or why it failed."""

    metrics: dict[str, float | None] = {}
    traffic: int = 0
    released: bool = False
    error: str = ""
    device_seconds: float = 0.0
    memory_bytes: int = 0


@dataclass(frozen=True)
class Trial:
    """One candidate's job, and the fold of devices that it is scored on."""

    bundle: JobBundle
    split: Split
    scenario: Scenario
    held_back: tuple[str, ...]


def deal_folds(names: Sequence[str], folds: int, seed: int) -> list[tuple[str, ...]]:
    if not 2 <= folds <= len(names):
        raise InputError(
            f"can't make {folds} folds of {len(names)} device(s) with readable logs",
            "Cross-validation needs at least 2 folds, and a sub-folder or file for each.",
        )
    shuffled = random.Random(f"{seed} folds").sample(sorted(names), len(names))
    return [tuple(sorted(shuffled[first::folds])) for first in range(folds)]


def run_trial(sources: Sequence[DataSource], trial: Trial, until: float = math.inf) -> TrialResult:
    try:
        return _run(sources, trial, until)
    except CoveyError as error:
        return TrialResult(error=error.one_line)


def _run(sources: Sequence[DataSource], trial: Trial, until: float) -> TrialResult:
    unseen = [each for each in sources if each.name in trial.held_back]
    kept = [each for each in sources if each.name not in trial.held_back]
    if not kept or not unseen:
        raise InputError("with these settings, too few devices have windows")
    with trial.bundle.opened() as job:
        fleet = Partition(kept, trial.split, job.train.seed)
        job = for_fleet_of(job, len(fleet.names))
        with running(job, fleet, trial.scenario.lenient()) as run:
            for _ in run.rounds():
                if time.time() > until and not run.aggregator.core.run.rounds.finished:
                    raise CoveyError("it ran out of time")
        profile = run.aggregator.core.run.revisions[FIRST].profile
        memory = memory_needed(job, profile, load_network(job))
    status = read_status(run.aggregator.records, running=False)
    model = Predictor(final_model(run.aggregator.records, status))
    parts = [each.sets[key] for each in unseen for key in ("train", "held_out")]
    traffic = status.traffic.up + status.traffic.down
    metrics, seconds = evaluate(model, job, *parts), run.env.scheduler.seconds / len(fleet.names)
    return TrialResult(dict(metrics), traffic, status.release is not None, "", seconds, memory)


class _LogLine(msgspec.Struct, frozen=True):
    key: str
    settings: dict[str, Any]
    held_back: tuple[str, ...]
    result: TrialResult


def fingerprint(sources: Sequence[DataSource]) -> bytes:
    digest = hashlib.sha256()
    for source in sources:
        table = source.sets["train"].table
        assert isinstance(table, MemoryTable)
        digest.update(table.values.tobytes())
        for windows in source.sets.values():
            digest.update(ascii((source.name, windows.classes)).encode() + windows.starts.tobytes())
            digest.update(b"" if windows.targets is None else windows.targets.tobytes())
    return digest.digest()


def key_of(trial: Trial, data: bytes) -> str:
    """A hash of the job, the files that it names, the logs, the scenario and Covey's version."""
    digest = hashlib.sha256(VERSION.encode() + data + trial.bundle.encoded)
    digest.update(ascii((trial.split, trial.scenario, trial.held_back)).encode())
    for content in trial.bundle.files.values():
        digest.update(content or b"")
    return digest.hexdigest()[:32]


class TrialLog:
    """The finished trials, one JSON line each, so that a sweep resumes after an interruption."""

    def __init__(self, path: Path) -> None:
        check_log(path, _LINE_START, "a sweep's trials", "--out")
        self._path = path
        self.results: dict[str, TrialResult] = {}
        content = path.read_bytes() if path.exists() else b""
        self._torn = not content.endswith(b"\n") and bool(content)
        for text in content.splitlines():
            try:
                line = msgspec.json.decode(text, type=_LogLine)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                continue  # A line that a crash cut short: its trial runs again.
            if not line.result.error:  # Its cause, such as a full disk, may have passed.
                self.results[line.key] = line.result

    def add(self, key: str, settings: dict[str, Any], trial: Trial, result: TrialResult) -> None:
        line = msgspec.json.encode(_LogLine(key, settings, trial.held_back, result), enc_hook=str)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            file.write(b"\n" * self._torn + line + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self.results[key], self._torn = result, False
