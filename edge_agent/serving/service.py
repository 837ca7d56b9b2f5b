"""The serving thread. It shares no lock, socket or database with training or the fleet's link."""

import math
import sys
import threading
from dataclasses import replace
from pathlib import Path

from covey.commands.log import log_notice
from covey.data import Windows
from covey.errors import CoveyError
from covey.events import Notice
from covey.job.data import Aliases, Data
from covey.live_score import Predicted
from covey.reactor import Reactor
from edge_agent.model_files import MODEL_FILE, ModelFiles
from edge_agent.serving.places import Places, Topic
from edge_agent.serving.recording import Recording
from edge_agent.serving.scorer import Health, ServedModel
from edge_agent.serving.served_job import ServedJob
from edge_agent.serving.sinks import FileSink, Sink, TopicSink
from edge_agent.serving.sources import FileSource, LiveSource, Subscription, TopicSource

_MARK_FILE = ".followed"
_SWITCH_SECONDS = 0.0005  # How long another thread may keep Python's lock from this one.


class Service:
    """Scores live windows with each job's installed release, for as long as it is entered."""

    def __init__(self, places: Places, state: Path, files: ModelFiles, agent: Reactor) -> None:
        """`agent` is woken with news, and stopped by a bug."""
        self._logs, self._files, self._agent, self._reactor = places.logs, files, agent, Reactor()
        self.recording = Recording(places.logs, state / "logs", self._learn_usual)
        self._sink, self._topic = self._sink_for(places), self._subscription_for(places)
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

    def _sink_for(self, places: Places) -> Sink | None:
        if isinstance(places.predictions, Topic):
            return TopicSink(places.predictions, self._reactor)
        return FileSink(places.predictions) if places.predictions else None

    def _subscription_for(self, places: Places) -> Subscription | None:
        own = places.predictions.name if isinstance(places.predictions, Topic) else None
        if places.sensors is None:
            return None
        return Subscription(places.sensors, self._reactor, self.recording, own)

    def _source_in(self, folder: Path) -> LiveSource:
        if self._topic:
            return TopicSource(self._topic)
        assert self._logs is not None
        return FileSource(self._logs, folder / _MARK_FILE, self._reactor.now)

    def __enter__(self) -> "Service":
        sys.setswitchinterval(_SWITCH_SECONDS)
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
            self._jobs[job] = ServedJob(name, model, self._source_in(home), home)
        self._reactor.wake()

    def use_aliases(self, job: int, aliases: Aliases) -> None:
        if (served := self._jobs.get(job)) and aliases != served.aliases:
            served.aliases = dict(aliases)
            self._reactor.wake()

    def health(self, job: int) -> Health:
        return served.health if (served := self._jobs.get(job)) else Health()

    def predicted(self, job: int) -> Predicted:
        return served.recent.counts if (served := self._jobs.get(job)) else Predicted()

    def _learn_usual(self, data: Data, windows: Windows) -> None:
        for served in [*self._jobs.values()]:
            served.learn_usual(data, windows)

    def _run(self) -> None:
        reactor, topic, sink, jobs = self._reactor, self._topic, self._sink, []
        try:
            while not reactor.stopping:
                self._turn(jobs := [*self._jobs.values()], reactor.now())
                sources = [each.source.wake_at for each in jobs]
                reactor.wait(min([topic.wake_at if topic else math.inf, *sources]))
            for served in jobs if sink and sink.close() else ():
                served.source.mark(math.inf)
            if topic:
                topic.close(reactor.now(), any(each.faulty for each in jobs))
        except Exception as error:
            self._error = error
            self._agent.stop()

    def _turn(self, jobs: list[ServedJob], now: float) -> None:
        topic, sink = self._topic, self._sink
        for served in jobs:
            served.take_up_model()
        if topic:
            topic.poll(now, any(each.faulty for each in jobs))
            self._say("live readings", topic.fault, "they can be read again")
        behind = bool(sink and sink.behind)
        scored = [each.score(now, wanted=bool(sink), hold_back=behind) for each in jobs]
        if sink:
            sink.send([line for made, _ in scored for line in made], now)
        trouble, notices = (sink.trouble(now), sink.notices(now)) if sink else (None, ())
        self._say("predictions", trouble, "they can be delivered again")
        for served, (_, own) in zip(jobs, scored, strict=True):
            health = replace(own, stopped=own.stopped or trouble, notices=own.notices + notices)
            whose = f"{served.name}: " * (len(jobs) > 1)
            self._say(f"{whose}sensors", own.broken, "they are no longer found broken")
            self._say(f"{whose}scoring", own.stopped, "it has resumed")
            self._say(f"{whose}drift", own.drift, "it has ended")
            self._say(f"{whose}serving", " ".join(map(str, health.notices)), "that has ended")
            self._say(f"{whose}readings", served.source.fault, "they can be read again")
            if sink is None or sink.delivered:
                served.source.mark(now)
            if health != served.health:
                served.health = health
                self._agent.wake()

    def _say(self, subject: str, trouble: object, relief: str) -> None:
        if (text := str(trouble or "")) != self._said.get(subject, ""):
            self._said[subject] = text
            log_notice(Notice(f"{subject}: {trouble or relief}", bool(trouble)))
