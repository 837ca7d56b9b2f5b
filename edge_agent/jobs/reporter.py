"""What a device says of one job, and whether that has changed enough to be said at once."""

from covey.classes import ENOUGH_WINDOWS
from covey.data.changes import has_changed
from covey.faults import Code, Fault
from covey.least_counts import LEAST_WINDOWS
from covey.reporting import encode_fault
from covey.stages import DeviceStages
from covey.wire.answers import FaultCode, Findings
from covey.wire.messages import Flag, Report
from edge_agent.jobs.live_report import LiveReporter
from edge_agent.jobs.models import ModelStore
from edge_agent.jobs.outbox import Outbox
from edge_agent.jobs.readiness import Readiness
from edge_agent.jobs.releases import ServedRelease
from edge_agent.jobs.talk import Talk
from edge_agent.jobs.work import ServingNews
from edge_agent.session.identity import Identity


class Reporter:
    """It reads the job's parts, and remembers only what it has said."""

    def __init__(
        self,
        models: ModelStore,
        release: ServedRelease,
        readiness: Readiness,
        outbox: Outbox,
        live: LiveReporter,
        stages: DeviceStages,
        talk: Talk,
        identity: Identity,
    ) -> None:
        self._models, self._release, self._readiness = models, release, readiness
        self._outbox, self._live, self._stages, self._talk = outbox, live, stages, talk
        self._refused_jobs, self._may_upload = identity.refused_jobs, identity.may_upload
        self.serving, self._compared = ServingNews(), (b"", b"", False)
        self._said: tuple[object, ...] = ()
        self._said_unknown: dict[str, int] | None = None

    @property
    def refused(self) -> bool:
        """By the device's owner."""
        return self._models.job is not None and self._models.job.name in self._refused_jobs

    @property
    def _barred(self) -> Fault | None:
        if self.refused:
            return Fault(Code.REFUSED_JOB)
        models = self._models
        if models.sends_activations and not self._may_upload:
            return Fault(Code.NO_ACTIVATIONS)
        return models.fault or self._stages.unmet(models.job)

    @property
    def held(self) -> bool:
        """It answers no query either."""
        return bool(self._barred or self._readiness.hold)

    @property
    def reason(self) -> Fault | None:
        """Why it does not train."""
        return self._barred or self._readiness.data_fault or self._readiness.hold

    @property
    def _notices(self) -> tuple[Fault, ...]:
        return *self.serving.notices, *self._readiness.notices, *self._talk.notices

    @property
    def has_news(self) -> bool:
        return self._news() != self._said

    def say_again(self) -> None:
        """What is said only when it changes may have been lost."""
        self._live.say_again()
        # With none to name, a hello says so by itself once the logs have been read.
        self._said_unknown = {} if self._readiness.summary or not self._models.job else None

    def report(self, now: float, in_touch: bool, wants_snapshot: bool) -> Report:
        """An answer is sent only once the device is `in_touch`."""
        models, readiness, live = self._models, self._readiness, self._release.live
        summary, answer, self._said = readiness.summary, self._outbox.answer, self._news()
        # If it said that it rests before its answer could follow, the round would not wait for it.
        reason = None if answer and not in_touch else self.reason
        flags = (
            Flag.WANTS_SNAPSHOT * wants_snapshot
            + Flag.QUERIES_ONLY * bool(reason and not self.held)
            + Flag.NEW_DATA * self._has_new_data
            + Flag.REFUSES * self.refused
            + Flag.NEW_CLASS * readiness.new_class
            + Flag.SITE_PROGRESS * self._talk.has_progress
        )
        heartbeat, refused = models.job.link.heartbeat if models.job else 0, self._release.refused
        notices = {each.code: each for each in self._notices}
        report = Report(
            0,
            b"",
            setup=models.setup,
            weights=b"".join(sorted(models.ids, key=live.weights.__ne__)),
            release=live.number,
            windows=(summary.train, summary.held_out) if summary else None,
            answer=answer if in_touch else None,
            flags=flags,
            reason=self._encode_any(reason),
            summary=summary if models.revisions.profiling else None,
            refused=refused and (refused[0], self.encode(refused[1])),
            drift=self._encode_any(self.serving.drift),
            behind=readiness.behind,
            stopped=self._encode_any(self.serving.stopped),
            notices=tuple(map(self.encode, notices.values()))[:16],  # The most that a report takes.
            conventions=readiness.conventions if models.revisions.profiling else None,
            live=self._live.report(live.number, now, heartbeat),
            unknown=self._unknown_to_say(),
            labels=models.labels_id,
            contacts=self._talk.directory.id,
        )
        blames_data = bool(reason and readiness.data_fault and not self._barred)
        return self._stages.redact(report, models.job, blames_data=blames_data)

    def encode(self, fault: Fault) -> FaultCode:
        """The one way by which anything that is wrong leaves the device."""
        return encode_fault(fault, self._models.job, self._models.revisions)

    def _encode_any(self, fault: Fault | None) -> FaultCode | None:
        return self.encode(fault) if fault else None

    def _unknown_to_say(self) -> dict[str, int] | None:
        unknown = self._readiness.unknown
        if unknown is None or unknown == self._said_unknown:
            return None
        self._said_unknown = unknown
        return unknown

    @property
    def _has_new_data(self) -> bool:
        job, now = self._models.job, self._readiness.sketch
        if not (now and job) or isinstance(self._outbox.answer, Findings):
            return False
        summed = self._outbox.memory(job.train.method)
        if self._compared[:2] != (summed, now):
            self._compared = summed, now, bool(summed) and has_changed(summed, now, LEAST_WINDOWS)
        return self._compared[2]

    def _news(self) -> tuple[object, ...]:
        """What the aggregator should hear at once when it changes."""
        models, readiness, release = self._models, self._readiness, self._release
        summary, serving = readiness.summary, self.serving
        has_data = summary and (summary.train > 0, summary.held_out > 0)
        classes = summary and models.revisions.profiling and tuple(summary.classes)
        fitness = self.held, has_data, classes, readiness.behind, self._has_new_data
        faults = self.reason, serving.drift, serving.stopped, *self._notices
        # A count that grows rides with other reports, and is news only with each further digit.
        amiss = [each and (each.code, each.names, len(str(each.count))) for each in faults]
        unknown = [
            (k, n >= ENOUGH_WINDOWS, n.bit_length()) for k, n in (readiness.unknown or {}).items()
        ]
        live = self._live.news(release.live.number), unknown, readiness.new_class
        held = (
            models.setup,
            models.labels_id,
            release.live,
            release.refused,
            self._talk.directory.id,
        )
        return *held, amiss, *fitness, *live, self._talk.has_progress
