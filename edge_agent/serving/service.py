"""The serving thread. It shares no lock, socket or database with training or the fleet's link.

Other threads hand it a new model, aliases or drift bands by assigning one attribute, and read its
health the same way. It takes up a new model between two batches, and its source goes on as it
was, so no window is missed.
"""

import contextlib
import math
import sys
import threading
from dataclasses import replace
from pathlib import Path

import msgspec

from covey.commands.log import log_notice
from covey.data import Windows
from covey.errors import CoveyError
from covey.events import Notice
from covey.job.data import Aliases, Data, merged_aliases
from covey.reactor import Reactor
from covey.state.files import write_atomically
from edge_agent.serving.drift import Usual, usual_in
from edge_agent.serving.places import Places, Topic
from edge_agent.serving.recording import Recording
from edge_agent.serving.scorer import Health, Scorer, ServedModel, predictions
from edge_agent.serving.sinks import FileSink, Sink, TopicSink
from edge_agent.serving.sources import FileSource, LiveSource, TopicSource

_USUAL_FILE, _MARK_FILE = ".usual", ".followed"
_SWITCH_SECONDS = 0.0005  # How long another thread may keep Python's lock from this one.


class Service:
    """Scores live windows with the installed release, for as long as it is entered."""

    def __init__(self, places: Places, model: Path, agent: Reactor) -> None:
        """`model` is in the state folder. `agent` is woken with news, and stopped by a bug."""
        self._folder, self._agent, self._reactor = model.parent, agent, Reactor()
        self.recording = Recording(places.logs, self._folder / "logs", self._learn_usual)
        self.health = Health()
        self._model: ServedModel | None = None
        self._aliases: Aliases | None = None
        self._usual: Usual | None = None
        self._scorer: Scorer | None = None
        self._sink, self._source = self._sink_for(places), self._source_for(places)
        self._said: dict[str, str] = {}
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="serving", daemon=True)
        with contextlib.suppress(OSError, msgspec.DecodeError):
            self._usual = msgspec.json.decode((self._folder / _USUAL_FILE).read_bytes(), type=Usual)
        try:
            self._model = (
                ServedModel.load(model.read_bytes(), str(model)) if model.exists() else None
            )
        except (OSError, CoveyError):
            log_notice(Notice(f"{model} is damaged; predictions wait until it is rebuilt", True))

    def _sink_for(self, places: Places) -> Sink | None:
        if isinstance(places.predictions, Topic):
            return TopicSink(places.predictions, self._reactor)
        return FileSink(places.predictions) if places.predictions else None

    def _source_for(self, places: Places) -> LiveSource:
        if places.sensors:
            own = places.predictions.name if isinstance(places.predictions, Topic) else None
            return TopicSource(places.sensors, self._reactor, self.recording, own)
        assert places.logs is not None
        return FileSource(places.logs, self._folder / _MARK_FILE, self._reactor.now)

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

    def offer(self, model: bytes | None) -> None:
        """Loading takes time, so the caller's thread does it while the old model serves."""
        self._model = None if model is None else ServedModel.load(model)
        self._reactor.wake()

    def use_aliases(self, aliases: Aliases) -> None:
        """The current job's `data.aliases`. They are tried after the release's own names."""
        if aliases != self._aliases:
            self._aliases = dict(aliases)
            self._reactor.wake()

    def _learn_usual(self, data: Data, windows: Windows) -> None:
        """Called by the training thread, with the windows of any of its datasets."""
        model, usual = self._model, self._usual
        if not (model and len(windows) and _same_shape(data, model.job.data)):
            return
        if usual is None or usual.release != model.release:
            self._usual = usual_in(windows, model.profile, model.release)
            with contextlib.suppress(OSError):
                write_atomically(self._folder / _USUAL_FILE, msgspec.json.encode(self._usual))

    def _run(self) -> None:
        reactor, source, sink = self._reactor, self._source, self._sink
        try:
            while not reactor.stopping:
                self._turn(reactor.now())
                reactor.wait(source.wake_at)
            if sink and sink.close():
                source.mark(math.inf)
            source.close(reactor.now())
        except Exception as error:
            self._error = error
            self._agent.stop()

    def _turn(self, now: float) -> None:
        model, source, sink = self._model, self._source, self._sink
        # Aliases are handed over apart, so a release that differs only in them restarts nothing.
        data = msgspec.structs.replace(model.job.data, aliases={}) if model else None
        if data != (self._scorer.data if self._scorer else None):
            self._scorer = Scorer(data) if data else None
            source.faulty = False
            source.read_as(model.job.data if model else None)
        if model and (aliases := self._aliases) is not None:
            source.use_aliases(merged_aliases(model.job.data.aliases, aliases))
        scorer, made, health = self._scorer, [], Health()
        batches = source.poll(now, bool(sink and sink.behind))
        if model and scorer:
            for batch in batches:
                source.faulty = bool(fault := scorer.watch(model, batch))
                made += predictions(model, batch, fault) if sink else []
            health = scorer.health(model, source.absent(), self._usual)
            if idle := source.idle(now):  # What it has stored is as good to train on as ever.
                health = Health(drift=health.drift, notices=(idle,))
            health = replace(health, stopped=source.stopped(now))
        self._say("sensors", health.broken, "they are no longer found broken")
        self._say("scoring", health.stopped, "it has resumed")
        self._say("drift", health.drift, "it has ended")
        if sink:
            sink.send(made, now)
            trouble, notices = sink.trouble(now), health.notices + sink.notices(now)
            health = replace(health, stopped=health.stopped or trouble, notices=notices)
            self._say("predictions", trouble, "they can be delivered again")
        self._say("serving", " ".join(map(str, health.notices)), "that has ended")
        if sink is None or sink.delivered:
            source.mark(now)
        self._say("live readings", source.fault, "they can be read again")
        if health != self.health:
            self.health = health
            self._agent.wake()

    def _say(self, subject: str, trouble: object, relief: str) -> None:
        if (text := str(trouble or "")) != self._said.get(subject, ""):
            self._said[subject] = text
            log_notice(Notice(f"{subject}: {trouble or relief}", bool(trouble)))


def _same_shape(one: Data, other: Data) -> bool:
    return (one.channels, one.window, one.period) == (other.channels, other.window, other.period)
