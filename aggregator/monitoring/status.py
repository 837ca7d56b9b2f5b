"""The fleet as an operator sees it, read from the aggregator's records alone.

These are the documents that the commands print with `--json`, and that the console's API serves.
Whatever loads onnxruntime is imported only where it is needed, so that `covey status` is quick.
"""

from collections import Counter
from typing import TYPE_CHECKING

import msgspec

from aggregator.devices.roster import Device
from aggregator.monitoring.device_status import (
    STATES,
    DeviceStatus,
    Traffic,
    describe_device,
    traffic_of,
)
from aggregator.releases.catalogue import Catalogue, Entry
from aggregator.stored import Facts, Pipeline, Progress, Question
from covey.job import Job
from covey.state.records import Records
from covey.wire.tasks import Task, Train

if TYPE_CHECKING:
    from aggregator.privacy.report import PrivacyStatus


class _Masked(msgspec.Struct):
    """What a masked poll is there to ask. Its own task is only the protocol's current step."""

    subject: Task


class OpenRound(msgspec.Struct):
    round: int
    chosen: int
    answered: int
    cohort: str | None


class Shipping(msgspec.Struct):
    """The candidate that is on its way to the fleet."""

    release: int | None
    round: int
    cohort: str | None
    phase: str
    stage: int
    """From 1; 0 until it has canaries."""
    stages: tuple[float, ...]
    canaries: int
    installed: int


class Budget(msgspec.Struct):
    bytes: int
    period: str


class Status(msgspec.Struct):
    name: str
    task: str
    running: bool
    console: str | None
    round: int
    rounds: int
    open_rounds: list[OpenRound]
    done: bool
    paused: bool
    waiting: str | None
    train_loss: float | None
    release: int | None
    cohorts: dict[str, int]
    """The live release of each cohort that has its own."""
    pinned: bool
    candidate: str | None
    rollout: Shipping | None
    serving: dict[int, int]
    """How many devices have each release."""
    notes: list[str]
    traffic: Traffic
    budget: Budget | None
    idle_mb_per_month: float
    privacy: "PrivacyStatus | None"
    dropped: dict[str, int]
    refused: list[dict[str, str]]
    states: dict[str, int]
    drifting: int
    devices: list[DeviceStatus]


def read_status(records: Records, *, running: bool) -> Status:
    job, facts = records.need("job", Job), records.need("facts", Facts)
    progress, pipeline = records.need("progress", Progress), records.need("pipeline", Pipeline)
    roster = records.each("device/", Device)
    roster.sort(key=lambda each: (each.revoked, each.name))
    entries = Catalogue(records).entries
    open_rounds, owing = _open_rounds(records)
    devices = [describe_device(device, owing) for device in roster]
    states = Counter(each.state for each in devices)
    serving = Counter(each.release for each in roster if each.release and not each.revoked)
    newest, current = entries.get(pipeline.serials), entries.get(pipeline.current)
    refusals = records.get("refusals", dict[str, str]) or {}
    budget = job.link.budget_mb
    return Status(
        name=job.name,
        task=job.model.task,
        running=running,
        console=(records.get("console", str) or None) if running else None,
        round=progress.round,
        rounds=job.train.rounds,
        open_rounds=open_rounds,
        done=facts.done,
        paused=facts.paused,
        waiting=None if facts.paused else progress.waiting or None,
        train_loss=progress.loss,
        release=entries[pipeline.live].number if pipeline.live else None,
        cohorts={name: entries[serial].number for name, serial in pipeline.cohorts.items()},
        pinned=pipeline.pinned,
        candidate=_describe(newest) if newest and newest.state != "live" else None,
        rollout=_shipping(current, pipeline, roster, job) if current else None,
        serving=dict(sorted(serving.items())),
        notes=list(facts.notes.values()),
        traffic=traffic_of(roster),
        budget=Budget(round(budget * 1e6), job.link.budget_period) if budget else None,
        idle_mb_per_month=job.link.idle_bytes_a_month / 1e6,
        privacy=_privacy(records) if job.privacy.on else None,
        dropped={
            "garbage": facts.garbage,
            "replayed": facts.replayed,
            "throttled": facts.throttled,
        },
        refused=[{"id": name, "reason": reason} for name, reason in refusals.items()],
        states=dict.fromkeys(STATES, 0) | states,
        drifting=sum(1 for each in roster if each.drift and not each.revoked),
        devices=devices,
    )


def _privacy(records: Records) -> "PrivacyStatus | None":
    from aggregator.privacy.report import read_privacy

    return read_privacy(records)


def _open_rounds(records: Records) -> tuple[list[OpenRound], set[str]]:
    """With the addresses of the devices that have yet to answer."""
    rounds, owing = [], set()
    turn = records.get("cohort/progress", Progress) or Progress()
    for key in records.names("poll/"):
        name, question = key.removeprefix("poll/"), records.need(key, Question)
        masked = records.get(f"sum/{name}", _Masked)
        if isinstance(task := masked.subject if masked else question.task, Train):
            answers = records.names(f"answer/{name}/")
            owing |= set(question.chosen) - {each.rpartition("/")[2] for each in answers}
            cohort = turn.cohort if name.startswith("cohort/") else None
            rounds.append(OpenRound(task.round, len(question.chosen), len(answers), cohort))
    return sorted(rounds, key=lambda each: each.round), owing


def _shipping(entry: Entry, pipeline: Pipeline, roster: list[Device], job: Job) -> Shipping:
    canaries = set(pipeline.canaries)
    return Shipping(
        entry.number or None,
        entry.round,
        entry.cohort or None,
        pipeline.phase,
        pipeline.stage + 1 if canaries else 0,
        job.release.stages,
        len(canaries),
        sum(each.address in canaries and each.release == entry.number for each in roster),
    )


def _describe(entry: Entry) -> str:
    return f"{entry.title} is {entry.state}" + (f": {entry.reason}" if entry.reason else "")
