"""One job as the serving thread runs it: its model, its source of windows, and its health.

Other threads hand it a new model, aliases or drift bands by assigning one attribute, and read its
health the same way. It takes up a new model between two batches, and its source goes on as it
was, so no window is missed.
"""

import contextlib
import math
from dataclasses import replace
from pathlib import Path

import msgspec

from covey.data import Windows
from covey.data.ahead import LiveInputs
from covey.data.losses import Losses
from covey.faults import Code, Fault
from covey.job.data import Aliases, Data, merged_aliases
from covey.job.tasks import EventSettings
from covey.tasks import has_range
from edge_agent.serving.drift import Usual, usual_in
from edge_agent.serving.events import EventWatch
from edge_agent.serving.kept_file import KeptFile
from edge_agent.serving.neighbour_wait import NeighbourWait
from edge_agent.serving.scorer import Health, RecentPredictions, Scorer, ServedModel
from edge_agent.serving.sources import LiveSource

_USUAL_FILE = ".usual"


class ServedJob:
    """`folder` is where it keeps what it has learned of the device's readings."""

    def __init__(
        self,
        name: str,
        model: ServedModel,
        source: LiveSource,
        folder: Path,
        losses: Losses,
        logs: Path | None = None,
        events: EventWatch | None = None,
    ) -> None:
        self.name, self.model, self.source = name, model, source
        cost = "what is usual is learned again, from the windows that it has now"
        self._file = KeptFile(folder / _USUAL_FILE, losses, cost)
        self._logs, self.events = logs, events
        self._ahead = LiveInputs(logs, model.job.data, model.job.forecast)
        self.settings: EventSettings | None = None
        """The job's own, which take the place of the release's."""
        self.messages: list[bytes] = []
        """The events of the last `score`."""
        self.aliases: Aliases | None = None
        """The job's own, which are tried after the release's names."""
        self.health, self.recent = Health(), RecentPredictions()
        self.neighbours = NeighbourWait()
        self.faulty = False
        """A sensor is stuck or out of range."""
        self._clock_was_set = False
        self._usual: Usual | None = None
        self._scorer: Scorer | None = None
        self._current = model
        with contextlib.suppress(msgspec.DecodeError):
            self._usual = msgspec.json.decode(self._file.read(), type=Usual)

    def learn_usual(self, data: Data, windows: Windows) -> None:
        """Called by the training thread, with the windows of any of its datasets."""
        model, usual = self.model, self._usual
        if not (len(windows) and _same_shape(data, model.job.data)):
            return
        if usual is None or usual.release != model.release:
            self._usual = usual_in(windows, model.profile, model.release)
        if self._usual is not usual or self._file.unsaved:
            self._file.write(msgspec.json.encode(self._usual))

    def on_clock_set(self, step: float) -> None:
        """Its source starts afresh, as the times that it holds no longer compare."""
        self._clock_was_set, counts = True, self.recent.counts
        self.recent.counts = msgspec.structs.replace(counts, at=counts.at and counts.at + step)

    def take_up_model(self) -> None:
        """Before the next readings are taken in, as a source that starts afresh looks back."""
        model = self.model
        # Aliases are handed over apart, so a release that differs only in them restarts nothing.
        data = msgspec.structs.replace(model.job.data, aliases={})
        if self._scorer is None or data != self._scorer.data or self._clock_was_set:
            if self.neighbours.wake_at < math.inf or not self.source.read_as(model.job.data):
                return
            self._scorer, self.faulty = Scorer(data, has_range=has_range(model.job)), False
            self._ahead = LiveInputs(self._logs, model.job.data, model.job.forecast)
            self._clock_was_set = False
        self._current = model
        if self.settings not in (None, model.job.events):
            self._current = replace(
                model, job=msgspec.structs.replace(model.job, events=self.settings)
            )
        if (aliases := self.aliases) is not None:
            self.source.use_aliases(merged_aliases(model.job.data.aliases, aliases))

    def score(self, now: float, *, wanted: bool, hold_back: bool) -> tuple[list[bytes], Health]:
        """The predictions for the new windows, if they are `wanted`, and how things stand."""
        model, source, scorer, made = self._current, self.source, self._scorer, []
        usual, self.messages = self._usual, []
        assert scorer is not None
        for batch, near in self.neighbours.through(source.poll(now, hold_back), scorer.data, now):
            own = batch._replace(windows=batch.windows[:, :, : len(scorer.data.channels)])
            self.faulty = bool(fault := scorer.watch(model, own if near else batch))
            if not (wanted or self.events) or not len((batch := self._ahead.extend(batch)).rows):
                continue
            for at, fields in enumerate(
                self.recent.make(self.name, model, batch, fault, usual, now)
            ):
                fields |= {"neighbours": near[at]} if near else {}
                made += [msgspec.json.encode(fields)] * wanted
                if self.events:
                    self.messages += self.events.watch(fields, model.predictor, model.job, now)
        health = scorer.health(model, source.absent(), usual)
        if idle := source.idle(now):  # What it has stored is as good to train on as ever.
            health = Health(drift=health.drift, notices=(idle,))
        unknown = Fault(Code.NO_COMING_VALUES) if self._ahead.lacking else None
        return made, replace(health, stopped=source.stopped(now) or unknown)


def _same_shape(one: Data, other: Data) -> bool:
    return (one.channels, one.window, one.period) == (other.channels, other.window, other.period)
