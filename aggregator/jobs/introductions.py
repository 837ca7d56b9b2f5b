"""Introduces devices that talk to each other: neighbours in a graph, and peers at a site."""

from collections.abc import Iterator

import msgspec

from aggregator.fleet.hosted import Reviews
from aggregator.jobs.participants import Participant, Participants
from aggregator.jobs.settings import JobSettings
from covey.algorithms import algorithm_of
from covey.job.traits import Trait
from covey.logs.names import listed
from covey.revision import id_of
from covey.wire.peers import Contact, Contacts

_NOBODY = msgspec.msgpack.encode(Contacts())


class Introductions:
    """Works out each device's `Contacts`, and keeps them until the fleet or the job changes."""

    def __init__(self, settings: JobSettings, participants: Participants, reviews: Reviews) -> None:
        self._settings, self._participants, self._reviews = settings, participants, reviews
        self._standing: dict[str, tuple[str, bool, bool]] = {}
        """For each device that takes part: its name, whether it trains, and if it is left out."""
        self._addresses: dict[str, str] = {}
        self._made: dict[str, bytes] = {}
        self._edges: dict[str, dict[str, float]] = {}
        self.on_edited()

    def on_edited(self) -> None:
        job = self._settings.job
        self.links_changed = bool(self._edges or job.graph.links)
        self._gives, self._edges = algorithm_of(job).gives, job.graph.shares()
        self._made.clear()
        self._warning: str | None = None
        self._barred: tuple[str, ...] | None = None
        self.on_round()

    def on_round(self) -> None:
        for address in self._participants.by_address if self._talks else ():
            self.on_changed(address)

    @property
    def _talks(self) -> bool:
        return bool(self._gives & (Trait.NEIGHBOURS | Trait.PEERS))

    def on_changed(self, address: str) -> None:
        if not self._talks:
            return
        each, before = self._participants[address], self._standing.pop(address, None)
        if each.takes_part and each.device.exchange_key and not each.device.revoked:
            sound = not each.record.left_out
            self._standing[address] = each.name, not each.record.passed_over, sound
            self._addresses[each.name] = address
        if before == (now := self._standing.get(address)):
            return
        self._made.pop(address, None)
        self.links_changed, self._warning = self.links_changed or bool(self._edges), None
        if Trait.PEERS in self._gives and (before or (now and not now[2])):
            self._made, self._barred = {}, None
            self._reviews.add_everyone()
        names = (x for known in filter(None, (before, now)) for x in self._edges.get(known[0], ()))
        for neighbour in filter(None, map(self._addresses.get, names)):
            self._made.pop(neighbour, None)
            self._reviews.add([neighbour])

    def _is_sound(self, address: str) -> bool:
        return address in self._standing and self._standing[address][2]

    def _neighbours(self, name: str) -> Iterator[tuple[Participant, float]]:
        for other, share in self._edges.get(name, {}).items():
            address = self._addresses.get(other, "")
            if self._is_sound(address) and self._standing[address][0] == other:
                yield self._participants[address], share

    def content_for(self, participant: Participant) -> bytes:
        if (address := participant.address) not in self._standing or not self._talks:
            return _NOBODY
        if address not in self._made:
            near = self._neighbours(participant.name)
            contacts = Contacts(
                tuple(Contact(x.address, x.device.exchange_key, w) for x, w in near)
            )
            if Trait.PEERS in self._gives and all(self._standing[address][1:]):
                certificate = self._participants.fleet.certify(address, self._settings.number)
                contacts = Contacts((), certificate, self._barred_addresses())
            self._made[address] = msgspec.msgpack.encode(contacts)
        return self._made[address]

    def _barred_addresses(self) -> tuple[str, ...]:
        if self._barred is None:
            everyone = self._participants.by_address.values()
            barred = (x.address for x in everyone if x.device.revoked or x.record.left_out)
            self._barred = tuple(sorted(barred))
        return self._barred

    def id_for(self, participant: Participant) -> bytes | None:
        """None if it holds them, or neither has any nor needs any."""
        content, held = self.content_for(participant), participant.reported.contacts
        if content == _NOBODY and not held:
            return None
        return None if (id := id_of(content)) == held else id

    def links(self) -> Iterator[tuple[str, str]]:
        """The addresses of each sender and receiver that a broker must let talk."""
        for address, (name, *_) in self._standing.items():
            yield from ((address, each.address) for each, _ in self._neighbours(name))

    @property
    def warning(self) -> str:
        if self._warning is None:
            self._warning = self._doubt()
        return self._warning

    def _doubt(self) -> str:
        """Names in the graph that are no device's are most often misspelt."""
        if not self._edges:
            return ""
        names = {name for name, *_ in self._standing.values()}
        absent, apart = sorted(self._edges.keys() - names), sorted(names - self._edges.keys())
        parts = [f"{len(absent):,} name(s) in the graph are no device's: {listed(absent)}"]
        parts = parts * bool(absent) + [f"{len(apart):,} device(s) have no edge: {listed(apart)}"]
        return ". ".join(parts if absent and apart else parts[: bool(absent)])
