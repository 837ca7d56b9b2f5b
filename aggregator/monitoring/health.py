"""What needs a person, over the whole fleet and all its jobs, with the gravest first."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import msgspec

from aggregator.fleet.job_list import read_jobs
from aggregator.fleet.keys import stored_keys
from aggregator.fleet.roster import Device, refused_lately
from aggregator.jobs.live_quality import disagreeing, is_falling, is_far_below, unknown_classes
from aggregator.jobs.records import DISTRUSTED
from aggregator.jobs.releases import ReleaseRecord
from aggregator.monitoring.job_state import JobMember, JobState
from aggregator.monitoring.live import last_prediction, read_live
from covey.faults import Code
from covey.logs.names import listed
from covey.operator_log import read_notes
from covey.state.records import Records

Health = Literal["ok", "warning", "failing"]
KINDS = {
    "falling_accuracy": "The live release does far worse on new labels than it did, which is "
    "failing; or it scored far worse at its gate than an earlier one of its revision.",
    "unknown_classes": "Devices have labels that the model lacks.",
    "stopped_predictions": "A device's readings give no window, or it has been idle for a day.",
    "silent_devices": "A device does not answer, or was stopped.",
    "refused_devices": "One was not let in, in the last day.",
    "stuck_round": "A round is past its deadline. With no release live, that is failing.",
    "disagreeing_device": "One scores far below the rest, or is left out for its labels or sums.",
    "unfamiliar_readings": "Most of a device's windows are unlike its training, or it has drift.",
    "troubled_devices": "A device can't train or install, is cloned or outdated, is in no job, or "
    "lacks its site's broker.",
    "missing_sensor": "A device keeps an older release, as it lacks a sensor.",
    "job_not_applied": "An edit was refused, a model can't be built, or a graph names a stranger.",
    "no_release": "A job ended with none, or with one too large for devices; or all are retired.",
    "not_erased": "A forgotten device has yet to erase itself.",
    "damaged_state": "The aggregator has recovered from damage. If its key is new, it is failing.",
    "not_running": "The aggregator is not running, or the fleet has moved.",
}
_DAY = 86400.0
_MOST_NAMED = 20
_NORMAL = {
    code.sentence
    for code in (
        *(Code.HOURS, Code.LOAD, Code.HEAT, Code.BATTERY, Code.ONLY_IF, Code.REFUSED_JOB),
        *(Code.NO_LABELS, Code.NO_WINDOW, Code.TOO_FEW, Code.EMPTY_SITE),
    )
}
"""Reasons not to train that a sound device may have for good."""


class Alert(msgspec.Struct):
    """One thing that needs a person."""

    kind: str
    severity: Health
    text: str
    job: str | None = None
    devices: list[str] = []
    """The first few that it concerns."""


def health_of(alerts: Sequence[Alert]) -> Health:
    return alerts[0].severity if alerts else "ok"


def read_alerts(
    records: Records, roster: list[Device], jobs: list[JobState], *, running: bool, now: float
) -> list[Alert]:
    if (keys := stored_keys(records)) and keys.moved_to:
        text = f"the fleet has moved to {keys.moved_to}. This folder only sends devices on to it"
        return [Alert("not_running", "warning", text)]
    alerts = [*_of_fleet(records, roster, jobs, running, now)]
    for state in jobs:
        for alert in (*_of_model(state), *_of_devices(state, now), *_of_training(state, now)):
            text = f"{state.name}: {alert.text}" if len(jobs) > 1 else alert.text
            alerts.append(msgspec.structs.replace(alert, text=text, job=state.name))
    return sorted(alerts, key=lambda each: (each.severity != "failing", [*KINDS].index(each.kind)))


def _about(kind: str, names: list[str], text: str, among: float = math.inf) -> Iterator[Alert]:
    """It is grave if they are half of `among`."""
    if names:
        severity: Health = "failing" if 2 * len(names) >= among else "warning"
        text = f"{len(names):,} device(s) {text}: {listed(names)}"
        yield Alert(kind, severity, text, None, names[:_MOST_NAMED])


def _of_fleet(
    records: Records, roster: list[Device], jobs: list[JobState], running: bool, now: float
) -> Iterator[Alert]:
    if not running:
        yield Alert("not_running", "warning", "the aggregator is not running, so this may be stale")
    for subject, text in read_notes(records).items():
        if subject in ("key", "recovery"):
            yield Alert("damaged_state", "failing" if subject == "key" else "warning", text)
    if not jobs and read_jobs(records):
        yield Alert("no_release", "warning", "every job is retired, so no device serves a model")
    enrolled = [each for each in roster if not each.revoked]
    silent = [each.name for each in enrolled if each.silent or each.back_at == math.inf]
    yield from _about("silent_devices", silent, "are silent or stopped", len(enrolled))
    lately = refused_lately(records.get("refused at", dict[str, float]) or {}, now)
    yield from _about("refused_devices", lately, "were refused in the last day")
    amiss = [each.name for each in enrolled if each.outdated or each.cloned_until]
    yield from _about("troubled_devices", amiss, "are cloned, or need upgrading", len(enrolled))
    busy = {each.device.address for state in jobs for each in state.members}
    idle = [each.name for each in enrolled if each.address not in busy]
    yield from _about("troubled_devices", idle if jobs else [], "match no job's `devices`")
    waiting = [each.name for each in roster if each.erasing]
    yield from _about("not_erased", waiting, "were forgotten, and have not yet erased their data")


def _of_model(state: JobState) -> Iterator[Alert]:
    entry, classifies = state.releases.live, state.classifies
    if entry and is_falling(state.reports, entry.metrics, classifies=classifies):
        live, gate = read_live(state), entry.metrics.get("accuracy")
        text = f"release {entry.number} does far worse on new labels than it did"
        if live.accuracy is not None:
            text += f": {live.accuracy:.0%} of {live.windows:,} windows"
            text += "" if gate is None else f", against {gate:.0%} at the gate"
        elif live.rmse is not None:
            text += f": an RMSE of {live.rmse:.3g} over {live.windows:,} windows"
        yield Alert("falling_accuracy", "failing", text)
    elif entry:
        yield from _of_decline(entry, state.releases.entries.values())
    unknown = [each for each in state.enrolled if each.part.unknown or each.part.reported.new_class]
    if unknown:
        counts = unknown_classes(each.part for each in unknown)
        which = listed([f"{name} ({count:,} windows)" for name, count in counts.items()])
        text = f"have labels that the model lacks{which and f', {which}'}"
        yield from _about("unknown_classes", [each.device.name for each in unknown], text)


def _of_decline(live: ReleaseRecord, entries: Iterable[ReleaseRecord]) -> Iterator[Alert]:
    """Training again ends a fall in the live score, but may not have mended it."""
    before = (x for x in entries if x.state == "superseded" and x.serial < live.serial)
    alike = [x for x in before if x.revision_number == live.revision_number and not x.cohort]
    if better := [x for x in alike if is_far_below(live.metrics, x.metrics)]:
        name, best = "accuracy" if "accuracy" in live.metrics else "loss", better[-1]
        text = (
            f"release {live.number} had {name} {live.metrics[name]:.2g} at its gate, and release "
            f"{best.number} had {best.metrics[name]:.2g} at its own. Check the labels and sensors"
        )
        useless = live.metrics["loss"] >= live.metrics["baseline_loss"]
        yield Alert("falling_accuracy", "failing" if useless else "warning", text)


def _of_devices(state: JobState, now: float) -> Iterator[Alert]:
    def those(test: Callable[[JobMember], object]) -> list[str]:
        return [each.device.name for each in state.enrolled if test(each)]

    def has_stopped(member: JobMember) -> bool:
        live = member.part.live_report
        last = last_prediction(live)
        return bool(member.part.reported.stopped or (live and last and live.at - last > _DAY))

    def is_elsewhere(member: JobMember) -> bool:
        live = state.reports.get(member.device.address)
        strange = live and 2 * live.live.unfamiliar > live.live.predicted
        return bool(strange or member.part.reported.drift)

    def is_troubled(member: JobMember) -> bool:
        said = member.part.reported
        unusual = said.reason and said.reason not in _NORMAL and not (said.lacks and said.release)
        return bool(said.refused or unusual)

    count, odd = len(state.enrolled), disagreeing(state.reports, classifies=state.classifies)
    yield from _about("stopped_predictions", those(has_stopped), "make no predictions", count)
    sites = those(lambda each: each.part.reported.site_trouble)
    yield from _about(
        "silent_devices", sites, "are gateways with silent, stopped or refused devices"
    )
    apart = those(
        lambda x: x.device.address in odd or x.part.left_out or x.part.fault == DISTRUSTED
    )
    text = "disagree with all the others. Check their labels and sensors"
    yield from _about("disagreeing_device", apart, text)
    text = "have drifted, or read what is unlike the windows that they trained on"
    yield from _about("unfamiliar_readings", those(is_elsewhere), text)
    text = "can't train or install. `covey status DEVICE` says why"
    yield from _about("troubled_devices", those(is_troubled), text, count)
    alone = those(lambda each: Code.NO_SITE_BROKER.sentence in each.part.reported.notices)
    yield from _about("troubled_devices", alone, "are not connected to a broker at their site")
    lacking = those(lambda each: each.part.reported.lacks and each.part.reported.release)
    yield from _about("missing_sensor", lacking, "lack a sensor, and keep an older release")


def _of_training(state: JobState, now: float) -> Iterator[Alert]:
    job, progress, run = state.job, state.progress, state.run
    for subject in ("privacy", "compile", "edit", "file", "graph"):
        if text := state.notes.get(subject):
            yield Alert("job_not_applied", "warning", text)
    if text := state.notes.get("unserved"):
        yield Alert("no_release", "warning", text)
    if job is None or run.paused:
        return
    if run.done and state.releases.live is None:
        way = "`covey propose` ships one" if job.train.serve_only else "`covey releases` says why"
        yield Alert("no_release", "warning", f"no model has been released: {way}")
    long = now - progress.waiting_since > job.train.deadline + job.train.interval
    if progress.waiting and not run.done and (long or progress.failures > 1):
        text = f"round {progress.round + 1} is stuck: {progress.waiting}"
        yield Alert("stuck_round", "warning" if state.releases.live else "failing", text)
