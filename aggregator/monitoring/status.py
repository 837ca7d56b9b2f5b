"""The fleet as an operator sees it, read from the aggregator's records alone.

These are the documents that the commands print with `--json`, and that the console's API serves.
Nothing here loads onnxruntime, so that `covey status` is quick.
"""

import time
from collections import Counter

import msgspec

from aggregator.fleet.job_list import find_job, read_jobs
from aggregator.fleet.roster import Device, FleetState
from aggregator.jobs.live_quality import unknown_classes
from aggregator.jobs.records import Participation, Progress, Question, RolloutState
from aggregator.jobs.releases import ReleaseRecord
from aggregator.moments import moment
from aggregator.monitoring.device_status import (
    STATES,
    DeviceStatus,
    Traffic,
    describe_device,
    traffic_of,
)
from aggregator.monitoring.health import Alert, Health, health_of, read_alerts
from aggregator.monitoring.job_state import JobState
from aggregator.monitoring.live import LiveStatus, read_live
from aggregator.monitoring.privacy import PrivacyStatus, read_privacy
from aggregator.overrides import read_overrides
from covey.errors import InputError, did_you_mean
from covey.job import Job
from covey.job.traffic import LinkSettings
from covey.logs.names import listed
from covey.state.records import Records
from covey.wire.instructions import Train

_NO_JOB = "a gateway that has no job yet"
_PINNED = "releases are held by a rollback or a pin: no new one ships until `covey unpin`"
_RETIRED = "this job is retired. `covey apply` brings it back"
_DROPPED = "garbage", "replayed", "throttled"


class OpenRound(msgspec.Struct):
    """A round that waits for answers."""

    round: int
    chosen: int
    answered: int
    """Under secure aggregation, in its current step."""
    cohort: str | None


class Shipping(msgspec.Struct):
    """The candidate that is on its way to the fleet."""

    release: int | None
    round: int
    cohort: str | None
    phase: str
    """`gate`, `held`, `install`, `soak` or `check`."""
    stage: int
    """From 1; 0 until it has canaries."""
    stages: tuple[float, ...]
    canaries: int
    installed: int
    soak_ends: str | None


class Budget(msgspec.Struct):
    """The bytes that each device may be billed in a period."""

    bytes: int
    period: str


class Status(msgspec.Struct):
    """The document of `covey status --json`."""

    health: Health
    alerts: list[Alert]
    """With `health`, of the fleet and all its jobs. The rest is of one job."""
    name: str
    jobs: list[str]
    task: str
    revision: int
    running: bool
    console: str | None
    """Its address."""
    round: int
    """How many have been merged."""
    rounds: int
    """How many are planned; 0 is no end."""
    open_rounds: list[OpenRound]
    """In async mode there are several."""
    done: bool
    paused: bool
    waiting: str | None
    """What the next round lacks."""
    train_loss: float | None
    release: int | None
    """The live one."""
    live: LiveStatus
    unknown_classes: dict[str, int]
    """The windows of each label that the model lacks."""
    cohorts: dict[str, int]
    """The live release of each cohort that has its own."""
    pinned: bool
    candidate: str | None
    """A sentence on the newest, unless it is live."""
    rollout: Shipping | None
    serving: dict[int, int]
    """How many devices have each release."""
    notes: list[str]
    """Standing warnings."""
    overrides: dict[str, str]
    """Each `--set` that stands, by key."""
    traffic: Traffic
    budget: Budget | None
    idle_mb_per_month: float
    """What an idle link costs a device."""
    privacy: PrivacyStatus | None
    dropped: dict[str, int]
    """Messages ignored as `garbage`, `replayed` or `throttled`."""
    refused: list[dict[str, str]]
    """The last devices that were not let in, each with its `id` and `reason`."""
    states: dict[str, int]
    """How many devices are in each."""
    drifting: int
    """How many report drift."""
    devices: list[DeviceStatus]


def _solved_without(roster: list[Device], parts: list[Participation], job: Job) -> list[str]:
    """A note on the devices that came too late for a solved head. Others have their own reason."""
    missing = [
        device.name
        for device, part in zip(roster, parts, strict=True)
        if (part.reported.windows or [0])[0]
        and not (part.contributed or part.declines or part.passed_over or device.revoked)
    ]
    if not missing or not any(each.contributed for each in parts):
        return []
    way = " Set train.rounds = 0 to take in each device as it comes."
    way *= bool(job.train.rounds and not job.privacy.epsilon)
    return [f"the model was solved without {len(missing):,} device(s): {listed(missing)}.{way}"]


def read_status(
    records: Records, *, running: bool, job: str | None = None, now: float | None = None
) -> Status:
    """`job` is a name, and by default the first. `now` is for a fleet in virtual time."""
    everyone = records.each("device/", Device)
    known = _known(everyone)
    chosen, jobs = find_job(records, job), read_jobs(records)
    states = {each: JobState(each, records, known) for each in jobs or [chosen]}
    active = [states[each] for each in jobs if not each.retired]
    alerts = read_alerts(records, known, active, running=running, now=now or time.time())
    return _status_of(states[chosen], records, everyone, [*states.values()], alerts, running)


def read_device(records: Records, name: str, job: str | None) -> dict[str, DeviceStatus]:
    """One device, by the name of each job that it is in: that `job`, or any."""
    known = _known(records.each("device/", Device))
    chosen, own = find_job(records, job), [each for each in known if each.name == name][:1]
    states = [JobState(each, records, own) for each in read_jobs(records) or [chosen]]
    dense, found = _dense(states), {}
    for state in (x for x in states if not x.retired and job in (None, x.name)):
        for each in state.members:
            owing, total = _open_rounds(state.records, state.progress)[1], dense[own[0].address]
            found[state.name] = describe_device(each.device, each.part, owing, state.number, total)
    if not found:
        raise InputError(
            f'no device of {"that" if job else "any"} job is "{name}"',
            f"`covey status` lists them.{did_you_mean(name, [each.name for each in known])}",
        )
    return found


def _known(everyone: list[Device]) -> list[Device]:
    return sorted((x for x in everyone if not x.erased), key=lambda x: (x.revoked, x.name))


def _dense(states: list[JobState]) -> Counter[str]:
    """By address. Traffic is the fleet's, and so is what it is compared with."""
    dense = Counter[str]()
    for each in states:
        dense.update({address: part.dense for address, part in each.parts.items()})
    return dense


def _status_of(
    state: JobState,
    whole: Records,
    everyone: list[Device],
    states: list[JobState],
    alerts: list[Alert],
    running: bool,
) -> Status:
    records, job, run, progress, releases = (
        state.records,
        state.job,
        state.run,
        state.progress,
        state.releases,
    )
    fleet, rollout = (
        whole.need("fleet", FleetState),
        records.get("rollout", RolloutState) or RolloutState(),
    )
    members = [] if state.retired else state.members
    roster, parts = [each.device for each in members], [each.part for each in members]
    open_rounds, owing = _open_rounds(records, progress)
    dense = _dense(states)
    devices = [
        describe_device(x.device, x.part, owing, state.number, dense[x.device.address])
        for x in members
    ]
    enrolled = [each for each in devices if each.state != "revoked"]
    serving = Counter(each.release for each in enrolled if each.release)
    live, newest, current = releases.live, releases.newest, releases.entries.get(rollout.current)
    refusals, link = (
        whole.get("refusals", dict[str, str]) or {},
        job.link if job else LinkSettings(),
    )
    unsolved = _solved_without(roster, parts, job) if job and not open_rounds else []
    return Status(
        health=health_of(alerts),
        alerts=alerts,
        name=job.name if job else _NO_JOB,
        jobs=[each.name for each in states if each.job and not each.retired],
        revision=state.term.revision,
        live=read_live(state),
        unknown_classes=unknown_classes(each.part for each in state.enrolled),
        task=job.model.task if job else "",
        running=running,
        console=(whole.get("console", str) or None) if running else None,
        round=progress.round,
        rounds=state.last_round,
        open_rounds=open_rounds,
        done=run.done,
        paused=run.paused,
        waiting=None if run.paused else progress.waiting or None,
        train_loss=progress.loss,
        release=live.number if live else None,
        cohorts={
            name: releases.entries[serial].number
            for name, serial in releases.catalogue.cohorts.items()
        },
        pinned=rollout.pinned,
        candidate=_describe(newest) if newest and newest.state != "live" else None,
        rollout=_shipping(current, rollout, parts, job) if current and job else None,
        serving=dict(sorted(serving.items())),
        notes=[
            *[_RETIRED] * state.retired,
            *[_PINNED] * rollout.pinned,
            *state.notes.values(),
            *unsolved,
        ],
        overrides={key: each.value for key, each in read_overrides(records).items()},
        traffic=traffic_of(everyone, dense.total()),
        budget=Budget(round(link.budget_mb * 1e6), link.budget_period) if link.budget_mb else None,
        idle_mb_per_month=link.idle_bytes_a_month / 1e6,
        privacy=read_privacy(records, whole) if job else None,
        dropped=dict.fromkeys(_DROPPED, 0) | fleet.dropped,
        refused=[{"id": name, "reason": reason} for name, reason in refusals.items()],
        states=dict.fromkeys(STATES, 0) | Counter(each.state for each in devices),
        drifting=sum(1 for each in enrolled if each.drift),
        devices=devices,
    )


def _open_rounds(records: Records, progress: Progress) -> tuple[list[OpenRound], set[str]]:
    """With the addresses of the devices that have yet to answer."""
    rounds, owing = [], set()
    turn = records.get("cohort/progress", Progress) or Progress()
    for key in records.names("poll/"):
        name, question = key.removeprefix("poll/"), records.need(key, Question)
        subject, own = question.subject, turn if name.startswith("cohort/") else progress
        if isinstance(subject, Train) or "round/" in name:  # A round of sums is a `Query`.
            answers = records.names(f"answer/{name}/")
            owing |= set(question.chosen) - {each.rpartition("/")[2] for each in answers}
            number = subject.round if isinstance(subject, Train) else own.round + 1
            rounds.append(OpenRound(number, len(question.chosen), len(answers), own.cohort or None))
    return sorted(rounds, key=lambda each: each.round), owing


def _shipping(
    entry: ReleaseRecord, rollout: RolloutState, parts: list[Participation], job: Job
) -> Shipping:
    canaries = set(rollout.canaries)
    return Shipping(
        entry.number or None,
        entry.round,
        entry.cohort or None,
        rollout.phase,
        rollout.stage + 1 if canaries else 0,
        job.release.stages,
        len(canaries),
        sum(each.address in canaries and each.reported.release == entry.number for each in parts),
        moment(rollout.until) if rollout.phase == "soak" else None,
    )


def _describe(entry: ReleaseRecord) -> str:
    return f"{entry.title} is {entry.state}" + (f": {entry.reason}" if entry.reason else "")
