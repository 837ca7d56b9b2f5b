"""A device's talk with its neighbours in a graph: their models, and their readings.

A model is sent once for each superstep, and one that is lost is done without. With it, a device
says how far it has a neighbour's past readings, and one whose owner shares them sends the rest.
Live readings are sent as they come, each time with the rest of their window.
"""

import contextlib
from collections.abc import Iterator

from covey.algorithms.training import NeighbourModel
from covey.data.neighbours import Neighbourhood, TargetSeries
from covey.errors import GarbageError
from covey.events import Publish, Received
from covey.job import Job
from covey.state.records import Records
from covey.wire.instructions import Train
from covey.wire.peers import Readings, Superstep
from covey.wire.topics import Lane
from edge_agent.jobs.directory import Directory

_PAST = "neighbour/"
NO_SERIES = TargetSeries()


class NeighbourTalk:
    """Their past readings are stored. All else is only worth its moment."""

    def __init__(self, directory: Directory, records: Records, *, shares: bool) -> None:
        self._directory, self._records, self._shares = directory, records, shares
        self._steps: dict[str, list[Superstep]] = {}
        """The last two of each: a neighbour may finish a superstep before this device starts it."""
        self._past: dict[str, TargetSeries] = {}
        for key in records.names(_PAST):
            with contextlib.suppress(GarbageError):  # The neighbour will send them again.
                self._past[key.removeprefix(_PAST)] = TargetSeries.unpack(records.need_bytes(key))
        self._live: dict[str, TargetSeries] = {}
        self.own = NO_SERIES
        self.effects: list[Publish] = []
        self.live: Neighbourhood = ()
        """Replaced whole, so that the serving thread may read it."""

    def _weighed(self, series: dict[str, TargetSeries]) -> Neighbourhood:
        known = self._directory.contacts.neighbours
        return tuple((x.weight, series[x.address]) for x in known if x.address in series)

    @property
    def past(self) -> Neighbourhood:
        return self._weighed(self._past)

    def heard(self) -> Iterator[NeighbourModel]:
        for each in self._directory.contacts.neighbours:
            for step in self._steps.get(each.address, ()):
                yield NeighbourModel(each.weight, step.base, step.offset)

    def on_contacts(self) -> None:
        """Nothing is kept of a device that is no longer a neighbour."""
        known = {each.address for each in self._directory.contacts.neighbours}
        for address in {*self._steps, *self._past, *self._live} - known:
            for held in (self._steps, self._past, self._live):
                held.pop(address, None)
            self._records.delete(_PAST + address)
        self.live = self._weighed(self._live)

    def forget_readings(self) -> None:
        if self._past or self._live:
            self._past, self._live, self.live = {}, {}, ()
            self._records.delete_all(_PAST)

    def on_superstep(self, round: Train, offset: bytes, job: Job) -> None:
        for each in self._directory.contacts.neighbours:
            since = self._past.get(each.address, NO_SERIES).newest if job.graph.readings else None
            message = Superstep(self._directory.job, round.id, round.weights, offset, since)
            self._send(each.address, message)

    def share(self, series: TargetSeries, job: Job) -> None:
        if self._shares and job.graph.readings:
            message = Readings(self._directory.job, series.pack(), live=True)
            for each in self._directory.contacts.neighbours:
                self._send(each.address, message)

    def _send(self, to: str, message: Superstep | Readings) -> None:
        self.effects.append(self._directory.seal(to, Lane.DOWN, message))

    def hear(self, event: Received, job: Job) -> bool:
        """True if it has brought past readings."""
        with contextlib.suppress(GarbageError):
            sender, message = self._directory.open(Lane.DOWN, event)
            if isinstance(message, Superstep):
                self._on_step(sender, message, job)
            elif isinstance(message, Readings) and job.graph.readings:
                self._on_readings(sender, message)
                return not message.live
        return False

    def _on_step(self, sender: str, step: Superstep, job: Job) -> None:
        earlier = self._steps.get(sender, [])[-1:]
        if earlier and step.id <= earlier[0].id:
            return
        self._steps[sender] = [*(x for x in earlier if x.base != step.base), step]
        wanted = self._shares and job.graph.readings and step.since is not None
        if wanted and len((newer := self.own.after(step.since or 0)).times):
            self._send(sender, Readings(self._directory.job, newer.pack(), live=False))

    def _on_readings(self, sender: str, message: Readings) -> None:
        held = self._live if message.live else self._past
        held[sender] = TargetSeries.of(
            [TargetSeries.unpack(message.series), held.get(sender, NO_SERIES)]
        )
        if message.live:
            self.live = self._weighed(self._live)
        else:
            self._records.put_bytes(_PAST + sender, held[sender].pack())
