"""The serving thread. It shares no lock, socket or database with training or the fleet's link."""

import math
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import SplitResult

import msgspec

from covey.commands.log import log_notice
from covey.data import Windows
from covey.data.neighbours import Neighbourhood, TargetSeries
from covey.errors import CoveyError
from covey.events import Notice
from covey.faults import Code, Fault
from covey.job.data import Aliases, Data
from covey.job.tasks import EventSettings
from covey.live_score import Predicted
from covey.reactor import Reactor
from covey.sources.clip_dataset import RECORDED
from edge_agent.model_files import MODEL_FILE, ModelFiles
from edge_agent.serving.connection import subscribe
from edge_agent.serving.event_outbox import EventOutbox
from edge_agent.serving.events import EventWatch
from edge_agent.serving.home_assistant import HomeAssistant
from edge_agent.serving.pipe import PcmPipe, PipeSource
from edge_agent.serving.places import Pipe, Places, Topic
from edge_agent.serving.program import Program
from edge_agent.serving.recording import Recording
from edge_agent.serving.scorer import Health, ServedModel
from edge_agent.serving.served_job import ServedJob
from edge_agent.serving.sinks import FileSink, Sink, TopicSink
from edge_agent.serving.sources import FileSource, LiveSource, Subscription, TopicSource

_MARK_FILE = ".followed"


class Service:
    """Scores live windows with each job's installed release, for as long as it is entered."""

    def __init__(
        self,
        places: Places,
        state: Path,
        files: ModelFiles,
        agent: Reactor,
        device: str = "",
        program: Program | None = None,
    ) -> None:
        """`agent` is woken with news, and stopped by a bug. A `program` stands for the places."""
        self._device, self._shares_events = device, places.shares_events
        self._logs, self._files, self._agent, self._reactor = places.logs, files, agent, Reactor()
        self.recording = Recording(places.logs, state / "logs", self._learn_usual)
        self._losses = losses = self.recording.losses
        self._lost: dict[str, Fault] = {}
        """The `_losses`, as of the last turn."""
        prefix = places.home_assistant
        self._home = HomeAssistant(prefix, self._reactor, device) if prefix else None
        self._sink = program.predictions if program else self._sink_for(places.predictions)
        self._topic = self._sensors_for(places, program)
        events = program.events if program else self._sink_for(places.events, True)
        watches = events or places.shares_events or self._home
        self._events = EventOutbox(state, events, losses) if watches else None
        self._jobs: dict[int, ServedJob] = {}
        self._said: dict[str, str] = {}
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="serving", daemon=True)
        for number in [*files.names]:
            try:
                self.offer(number, files.read(number))
            except (OSError, CoveyError):
                text = f"{files.home(number) / MODEL_FILE} is damaged; predictions wait"
                log_notice(Notice(f"{text} until it is rebuilt", True))

    def _sink_for(
        self, place: Topic | Path | SplitResult | None, durable: bool = False
    ) -> Sink | None:
        if isinstance(place, Topic):
            return TopicSink(place, self._reactor)
        if isinstance(place, SplitResult):
            from edge_agent.serving.webhook import WebhookSink

            return WebhookSink(place, self._reactor.wake)
        return FileSink(place, durable=durable) if place else None

    def _sensors_for(
        self, places: Places, program: Program | None
    ) -> Subscription | PcmPipe | None:
        wake = self._reactor.wake
        if program:
            program.readings.wake = wake
            return Subscription(program.readings, self.recording)
        if isinstance(places.sensors, Pipe):
            return PcmPipe(places.sensors, self.recording.folder / RECORDED, wake, self._losses)
        own = [each.name for each in (places.predictions, places.events) if isinstance(each, Topic)]
        starts = self._home.topics if self._home else ()
        if places.sensors is None:
            return None
        return Subscription(
            subscribe(places.sensors, wake),
            self.recording,
            lambda topic: topic in own or topic.startswith(starts),
        )

    def _source_in(self, folder: Path) -> LiveSource:
        if isinstance(self._topic, PcmPipe):
            return PipeSource(self._topic)
        if self._topic:
            return TopicSource(self._topic)
        assert self._logs is not None
        return FileSource(self._logs, folder / _MARK_FILE, self._reactor.now, self._losses)

    def __enter__(self) -> "Service":
        self.recording.start()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._reactor.stop()
        self._thread.join(5)
        self.recording.close()
        if self._error:
            raise self._error

    def offer(self, job: int, content: bytes | None) -> None:
        """Loading takes time, so the caller's thread does it while the old model serves."""
        if content is None:
            self._jobs.pop(job, None)
            return
        model, name, home = ServedModel.load(content), self._files.names[job], self._files.home(job)
        if served := self._jobs.get(job):
            served.name, served.model = name, model
        else:
            events = (
                EventWatch(self._device, self._events.open_in(name), not self._topic)
                if self._events
                else None
            )
            self._jobs[job] = ServedJob(
                name, model, self._source_in(home), home, self._losses, self._logs, events
            )
        self._reactor.wake()

    def use_aliases(self, job: int, aliases: Aliases) -> None:
        if (served := self._jobs.get(job)) and aliases != served.aliases:
            served.aliases = dict(aliases)
            self._reactor.wake()

    def use_events(self, job: int, settings: EventSettings) -> None:
        if served := self._jobs.get(job):
            served.settings = settings

    def use_neighbours(self, job: int, near: Neighbourhood, wait: float) -> None:
        if (served := self._jobs.get(job)) and (
            served.neighbours.near is not near or served.neighbours.wait != wait
        ):
            served.neighbours.near, served.neighbours.wait = near, wait
            self._reactor.wake()

    def take_readings(self, job: int) -> Iterator[TargetSeries]:
        """The device's newest, for its neighbours."""
        while (served := self._jobs.get(job)) and served.neighbours.unsent:
            yield served.neighbours.unsent.popleft()

    @property
    def running(self) -> bool:
        """Or yet to be entered."""
        return not self._reactor.stopping

    def releases(self) -> dict[str, int]:
        """By the name of each job that is served."""
        return {each.name: int(each.model.release) for each in [*self._jobs.values()]}

    def health(self, job: int) -> Health:
        own = served.health if (served := self._jobs.get(job)) else Health()
        return replace(own, notices=(*own.notices, *self._lost.values()))

    def predicted(self, job: int) -> Predicted:
        if (served := self._jobs.get(job)) is None:
            return Predicted()
        shared = served.events.past if served.events and self._shares_events else ()
        return msgspec.structs.replace(served.recent.counts, events=shared)

    def _learn_usual(self, data: Data, windows: Windows) -> None:
        for served in [*self._jobs.values()]:
            served.learn_usual(data, windows)

    def _run(self) -> None:
        reactor, topic, sink, jobs = self._reactor, self._topic, self._sink, []
        try:
            while not reactor.stopping:
                jobs = [*self._jobs.values()]
                for served in jobs if (step := reactor.follow_clock()) else ():
                    served.on_clock_set(step)
                self._turn(jobs, reactor.now())
                sources = [min(x.source.wake_at, x.neighbours.wake_at) for x in jobs]
                reactor.wait(min([topic.wake_at if topic else math.inf, *sources]))
            if self._events:
                self._events.close()
            if self._home:
                self._home.close()
            for served in jobs if (sink.close() if sink else self._events) else ():
                if served.neighbours.wake_at == math.inf:
                    served.source.mark(math.inf)
            if topic:
                topic.close(reactor.now(), any(each.faulty for each in jobs))
        except Exception as error:
            self._error = error
            self._agent.stop()

    def _turn(self, jobs: list[ServedJob], now: float) -> None:
        # Sinks have only timers, which setting the clock must not move.
        topic, sink, steady = self._topic, self._sink, time.monotonic()
        for served in jobs:
            served.take_up_model()
        if topic:
            topic.poll(now, any(each.faulty for each in jobs))
            self._say("live readings", topic.fault, "they can be read again")
        self._say_losses()
        behind = bool(sink and sink.behind)
        scored = [
            each.score(now, wanted=bool(sink or self._home), hold_back=behind) for each in jobs
        ]
        if sink:
            sink.send([line for made, _ in scored for line in made], steady)
        trouble, notices = (sink.trouble(steady), sink.notices(steady)) if sink else (None, ())
        self._say("predictions", trouble, "they can be delivered again")
        if home := self._home:
            home.show([(x, made) for x, (made, _) in zip(jobs, scored, strict=True)], steady)
            self._say("Home Assistant", unshown := home.trouble(steady), "it is reached again")
            trouble = trouble or unshown
        if events := self._events:
            messages = [x for each in jobs for x in each.messages]
            for retired in events.open_outside([each.name for each in jobs]):
                messages += EventWatch(self._device, retired).end(now)
            events.send(messages, steady)
            self._say(
                "events", undelivered := events.trouble(steady), "they can be delivered again"
            )
            trouble = trouble or undelivered
            if messages and self._shares_events:
                self._agent.wake()
        for served, (_, own) in zip(jobs, scored, strict=True):
            health = replace(own, stopped=own.stopped or trouble, notices=own.notices + notices)
            whose = f"{served.name}: " * (len(jobs) > 1)
            self._say(f"{whose}sensors", own.broken, "they are no longer found broken")
            self._say(f"{whose}scoring", own.stopped, "it has resumed")
            self._say(f"{whose}drift", own.drift, "it has ended")
            self._say(f"{whose}serving", " ".join(map(str, health.notices)), "that has ended")
            self._say(f"{whose}readings", served.source.fault, "they can be read again")
            scored_all = served.neighbours.wake_at == math.inf
            if scored_all and (sink is None or sink.delivered) and (events is None or events.safe):
                served.source.mark(now)
            if health != served.health or served.neighbours.unsent:
                served.health = health
                self._agent.wake()

    def _say_losses(self) -> None:
        """A count that grows is said again only with each further digit."""
        before, self._lost = self._lost, self._losses.by_subject
        for subject in before | self._lost:
            last, fault = before.get(subject), self._lost.get(subject)
            if _gist(last) != _gist(fault):
                if fault:
                    log_notice(Notice(str(fault), True))
                elif last and last.code is Code.DISK:
                    log_notice(Notice(f"{subject} works again"))
                self._agent.wake()

    def _say(self, subject: str, trouble: object, relief: str) -> None:
        if (text := str(trouble or "")) != self._said.get(subject, ""):
            self._said[subject] = text
            log_notice(Notice(f"{subject}: {trouble or relief}", bool(trouble)))


def _gist(fault: Fault | None) -> object:
    return fault and (fault.code, fault.detail, len(str(fault.count)))
