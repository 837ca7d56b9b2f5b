"""`covey doctor`'s checks. Each runs the agent's own code, and none writes to its state folder."""

import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec

from covey.commands.progress import reading_logs
from covey.commands.text import size
from covey.errors import CoveyError
from covey.faults import Code, Fault, FaultError
from covey.job import Job
from covey.job.traffic import LinkSettings
from covey.state.files import DATABASE, DEVICE_KEY
from covey.state.folder import Database
from covey.state.records import Records
from covey.tasks import task_of
from covey.wire.cost import keepalive_advice, packet_advice
from covey.wire.endpoint import Access, Endpoint, is_loopback, parse_url
from edge_agent.policy import Policy
from edge_agent.spares import FILES, SPARES, mend

if TYPE_CHECKING:
    import numpy as np

    from covey.data import Dataset, Windows
    from covey.revision import Revision
    from edge_agent.session.identity import Identity

_LEAST_BYTES = 20e6
_COPIES = 3
"""`data.store_mb` bounds the store, and each of its caches: the job's and an older release's."""
_MOST_NOTES = 3


@dataclass(frozen=True)
class DoctorFlags:
    """The agent's flags, as `covey doctor` was given them."""

    state: Path
    data: Path | None
    sensors: str | None
    join: str | None
    name: str | None
    broker: str | None
    broker_access: Access
    sensors_access: Access
    provider: str | None


class Finding(msgspec.Struct):
    """The result of one check."""

    check: str
    result: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    fix: str | None = None


def _failed(check: str, error: CoveyError | OSError) -> Finding:
    if isinstance(error, CoveyError):
        return Finding(check, "failed", error.cause, error.fix or None)
    cause = f"{error.filename or 'the disk'}: {error.strerror}"
    return Finding(check, "failed", cause, "Run this as the agent's user, and check the path.")


def examine(flags: DoctorFlags, policy: Policy) -> Iterator[Finding]:
    try:
        import onnxruntime  # noqa: F401 - all that follows needs it, and it may be what is broken.
    except ImportError as error:
        fix = "Install it again: pip install --force-reinstall onnxruntime. It needs a 64-bit OS."
        yield Finding("onnxruntime", "failed", f"it does not load: {error}", fix)
        return
    examination = _Examination(flags)
    steps = {
        "state": examination.state,
        "onnxruntime": examination.runtime,
        "token": examination.fleet,
        "requirement": examination.requirement,
        "disk": examination.disk,
        "model": examination.model,
        "data": examination.data,
        "sensors": examination.sensors,
    }
    for check, step in steps.items():
        try:
            yield from step()
        except (CoveyError, OSError) as error:
            yield _failed(check, error)
    if objection := policy.objection():
        fix = "It trains once that has passed. To train now, change the agent's flag."
        yield Finding("policy", "warning", f"the device would rest now: {objection}", fix)
    elif policy != Policy():
        yield Finding("policy", "ok", "nothing keeps the device from work now")


class _Examination:
    """The job comes from the aggregator if it answers, and otherwise from the state folder."""

    def __init__(self, flags: DoctorFlags) -> None:
        from edge_agent.jobs.runtime import Runtime

        self._flags, self._runtime = flags, Runtime(flags.provider)
        self._job: Job | None = None
        self._revision: Revision | None = None
        self._endpoint: Endpoint | None = None

    def _nearest_folder(self) -> Path:
        state = self._flags.state.absolute()
        return next(path for path in (state, *state.parents) if path.exists())

    def state(self) -> Iterator[Finding]:
        from covey.memo import NO_MEMO
        from edge_agent.jobs.held import job_records, stored_jobs
        from edge_agent.jobs.models import ModelStore
        from edge_agent.model_files import ModelFiles

        folder, nearest = self._flags.state, self._nearest_folder()
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise CoveyError(
                f"{nearest} is not a folder that this user can write to",
                "Run this as the agent's user, or give --state another folder.",
            )
        if not (folder / DATABASE).exists():
            yield Finding("state", "ok", f"{folder} is new: no agent has run with it")
            return
        with Database(folder, "agent", to_read=True) as database:
            database.check()
            records = Records(database)
            jobs = [
                ModelStore(job_records(records, n), NO_MEMO) for n in stored_jobs(records) or [0]
            ]
        for each in jobs:
            if each.fault:
                raise FaultError(each.fault)
        held = jobs[0]
        self._job, self._revision = held.job, held.revisions.current
        model = "has a model" if ModelFiles(folder).names else "has no model yet"
        yield Finding("state", "ok", f"{folder} is sound, and {model}")

    def runtime(self) -> Iterator[Finding]:
        import onnxruntime

        from covey.plan.trainer import find_provider

        found = f"{onnxruntime.__version__} on {platform.machine()}"
        found += f", with {find_provider(self._flags.provider)}"
        if self._revision:
            # If it does not load, the data can still be checked.
            revision, self._revision = self._revision, None
            self._runtime.trainer(revision.plan)
            self._revision, found = revision, f"{found}; it loads the fleet's plan"
        yield Finding("onnxruntime", "ok", found)

    def fleet(self) -> Iterator[Finding]:
        from covey.device_settings import unpack_settings
        from edge_agent.doctor.call import ANSWER_SECONDS, call_fleet
        from edge_agent.settings import BrokerRoute

        flags, (identity, damage) = self._flags, self._identity()
        yield from (Finding("files", "warning", each, "Check the disk.") for each in damage)
        token, name = identity.trusted.token, identity.name
        link = self._job.link if self._job else LinkSettings()
        yield Finding("token", "ok", f"it is whole, and for the fleet at {token.broker}")
        try:
            given = parse_url(flags.broker) if flags.broker else None
            route = BrokerRoute(given, flags.broker_access)
            endpoint, call = route.to(identity.trusted), call_fleet(route, identity, link)
            self._endpoint = endpoint
        except CoveyError as error:
            yield _failed("broker", error)
            return
        if call.fault:
            about_tls = any(word in call.fault.cause for word in ("certificate", "TLS", "SSL"))
            yield _failed("TLS" if about_tls else "broker", call.fault)
            return
        yield Finding("broker", "ok", f"{endpoint.url} accepts the login and the subscription")
        yield _tls(endpoint, pinned=bool(token.pin), dates_ignored=call.dates_ignored)
        if call.welcome is None:
            yield Finding(
                "aggregator",
                "failed",
                f"it has not answered in {ANSWER_SECONDS:g} s",
                "Check that `covey serve` runs on this broker. If its key is new, get a new token.",
            )
        elif call.welcome.refusal:
            yield Finding("aggregator", "failed", f"it refuses {name}: {call.welcome.refusal}")
        else:
            self._job = (
                unpack_settings(call.welcome.settings).job if call.welcome.settings else self._job
            )
            yield Finding("aggregator", "ok", f"it answers, and accepts {name} with this token")
        if seconds := call.limits.keepalive:
            detail = f"the broker refuses a keepalive of {link.keepalive} s, and takes {seconds}"
            yield Finding("keepalive", "warning", detail, keepalive_advice(seconds))
        if call.large_fault:
            yield _failed("packets", call.large_fault)
        elif call.limits.packet:
            yield Finding("packets", "warning", *packet_advice(call.limits.packet))

    def _identity(self) -> tuple["Identity", list[str]]:
        """As the agent would find it, in a copy, since an agent also stores what it finds."""
        from edge_agent import settings

        flags = self._flags
        token = settings.read_token(flags.join) if flags.join else None
        with tempfile.TemporaryDirectory() as scratch:
            for file in (*FILES, DEVICE_KEY):
                if (flags.state / file).exists():
                    shutil.copy(flags.state / file, scratch)
            if (flags.state / SPARES).is_dir():
                shutil.copytree(flags.state / SPARES, Path(scratch, SPARES))
            damage = [each.replace(scratch, str(flags.state)) for each in mend(Path(scratch))]
            try:
                return settings.load_identity(Path(scratch), token, flags.name, {}), damage
            except CoveyError as error:
                raise CoveyError(
                    error.cause.replace(scratch, str(flags.state)), error.fix
                ) from None

    def requirement(self) -> Iterator[Finding]:
        from covey.algorithms import algorithm_of
        from covey.job.traits import Trait
        from covey.stages.mask import unmet_by
        from edge_agent.settings import standing_requirement

        if self._job and Trait.ACTIVATIONS in algorithm_of(self._job).gives:
            detail = "the job is split, so the agent trains only if it is given --allow-upload"
            yield Finding("requirement", "warning", detail, "docs/scaling.md says what that sends.")
        if self._job and (least := standing_requirement(self._flags.state, None)):
            if unmet := unmet_by(self._job, least):
                raise CoveyError(
                    str(unmet), "Change the job, or start the agent with --require none."
                )
            yield Finding("requirement", "ok", "the job has the secure aggregation that it asks")

    def sensors(self) -> Iterator[Finding]:
        from edge_agent.doctor import call
        from edge_agent.serving.places import Topic, parse_places

        places = parse_places(None, self._flags.sensors, None, access=self._flags.sensors_access)
        places = places.beside(self._endpoint) if self._endpoint else places
        if not isinstance(topic := places.sensors, Topic):
            return  # To read a pipe would take its sound from the agent.
        heard = call.listen(topic, self._job.data if self._job else None)
        if heard.retained and not heard.live:
            raise FaultError(Fault(Code.ONLY_RETAINED))
        if not heard.live:
            detail = f"nothing came on {topic.name} in {call.ANSWER_SECONDS:g} s"
            yield Finding("sensors", "warning", detail, "Check the topic, and its publisher.")
        elif heard.lacking:  # It may only be slow.
            why = Fault(Code.LACKS_COLUMN, tuple(heard.lacking))
            yield Finding("sensors", "warning", f"there can be no predictions while {why}")
        else:
            yield Finding("sensors", "ok", f"readings arrive on {topic.name}")

    def disk(self) -> Iterator[Finding]:
        folder = self._nearest_folder()
        free = shutil.disk_usage(folder).free
        wanted = _LEAST_BYTES + (1e6 * _COPIES * self._job.data.store_mb if self._job else 0)
        detail = f"{size(free)} free in {folder}"
        if free >= wanted:
            yield Finding("disk", "ok", detail)
        else:
            fix = f"The agent may need {size(wanted)}. Free some space, or lower data.store_mb."
            yield Finding("disk", "failed" if free < _LEAST_BYTES else "warning", detail, fix)

    def model(self) -> Iterator[Finding]:
        """Follows the logs as serving would, with the release's settings and the job's aliases."""
        from covey.sources import source_of
        from edge_agent.serving.scorer import ServedModel

        path, file = self._flags.data, self._flags.state / "model.onnx"
        if path is None or self._flags.sensors or not (path.exists() and file.exists()):
            return
        model = ServedModel.load(file.read_bytes(), str(file))
        follower = source_of(model.job.data).follow(path, model.job.data, None)
        follower.use_aliases(self._job.data.aliases if self._job else {})
        list(follower.poll(0))  # It gives no window: what the logs hold so far is history.
        if stopped := follower.stopped(0):
            details = (
                "\n".join(follower.notes[-_MOST_NOTES:])
                or "`covey inspect FILE` shows how a log is read."
            )
            raise CoveyError(f"release {model.release} can make no predictions: {stopped}", details)
        yield Finding("model", "ok", f"release {model.release} can read the logs")

    def data(self) -> Iterator[Finding]:
        from covey.datasets import open_dataset
        from covey.sensors import out_of_range
        from covey.tasks import has_range
        from edge_agent.jobs.work import Survey, Surveyed
        from edge_agent.jobs.worker import Worker
        from edge_agent.settings import check_data

        path, job = self._flags.data, self._job
        if path is not None:
            check_data(path, self._flags.state)
        if path is None or job is None:
            why = "give --data to check the logs" if job else "the fleet's job is not known yet"
            yield Finding("data", "skipped", why)
            return
        with ExitStack() as stack:
            stack.enter_context(reading_logs())
            cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            dataset = stack.enter_context(closing(open_dataset(path, job, cache / "logs")))
            worker = Worker("doctor", lambda _: dataset, self._runtime, lambda _: None)
            survey = worker.run(Survey(job, self._revision, profiling=not self._revision))
            train, held_out = (
                _usable(x, job, self._revision) for x in (dataset.train, dataset.held_out)
            )
            lately = None
            if (
                self._revision
                and train
                and has_range(job)
                and not task_of(job).has_device_units(job)
            ):
                lately = out_of_range(
                    _newest_rows(dataset), job.data.channels, self._revision.profile
                )
        assert isinstance(survey, Surveyed)
        if survey.reason:
            raise FaultError(survey.reason)
        counts = f'{train:,} windows to train on and {held_out:,} held out, for "{job.name}"'
        yield Finding("data", "ok", counts)
        if lately:
            yield Finding("data", "warning", f"in its newest window, {lately}")
        for note in survey.notes[:_MOST_NOTES]:
            yield Finding("data", "warning", note, "`covey inspect FILE` shows how a log is read.")


def _usable(windows: "Windows", job: "Job", revision: "Revision | None") -> int:
    """Those of classes that the model lacks, say, are not."""
    if not (revision and len(windows)):
        return len(windows)
    try:
        return len(task_of(job).examples(windows, revision.profile).indices)
    except CoveyError:
        return 0


def _newest_rows(dataset: "Dataset") -> "np.ndarray":
    parts = (each for each in (dataset.train, dataset.held_out) if len(each))
    newest = max(parts, key=lambda each: each.starts[-1])
    return newest.table.gather(newest.starts[-1:], newest.window)[0]


def _tls(endpoint: Endpoint, *, pinned: bool, dates_ignored: bool) -> Finding:
    if dates_ignored:
        detail = "the broker's certificate is outside its dates, by this device's clock"
        return Finding("TLS", "warning", detail, "Set the clock, or renew the certificate.")
    if endpoint.secure:
        trust = "key is the one in the token" if pinned else "certificate is trusted"
        return Finding("TLS", "ok", f"the broker's {trust}")
    if is_loopback(endpoint.host):
        return Finding("TLS", "skipped", "the broker is on this machine")
    detail = "the link is not encrypted: messages are sealed, but topics and logins show"
    return Finding("TLS", "warning", detail, "Use an mqtts:// or wss:// broker.")
