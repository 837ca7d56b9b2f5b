"""The devices that this one may talk to for a job, and the seals between it and them."""

import msgspec

from covey.errors import GarbageError
from covey.events import Publish, Received
from covey.revision import id_of
from covey.state.records import Records
from covey.wire.envelope import Channel, Signer
from covey.wire.peers import (
    Beacon,
    Certificate,
    Contacts,
    Direct,
    open_direct,
    read_beacon,
    seal_direct,
    sender_of,
    sign_beacon,
)
from covey.wire.topics import Lane, address_of, site_topic, topic
from edge_agent.session.trust import DeviceTrust


class Directory:
    """The aggregator names its neighbours. A peer shows a certificate."""

    def __init__(self, job: int, records: Records, signer: Signer, trust: DeviceTrust) -> None:
        self.job, self.address = job, address_of(signer.public)
        self._records, self._signer, self._trust = records, signer, trust
        try:
            self._read(records.get_bytes("contacts"))
        except GarbageError:  # The aggregator will see that it has none, and send them again.
            self._read(None)

    def take(self, content: bytes) -> None:
        self._read(content)
        self._records.put_bytes("contacts", content)

    def _read(self, content: bytes | None) -> None:
        try:
            self.contacts = (
                msgspec.msgpack.decode(content, type=Contacts) if content else Contacts()
            )
        except msgspec.DecodeError:
            raise GarbageError("its contacts can't be read") from None
        self.id = id_of(content) if content else b""
        self._keys = {each.address: each.exchange_key for each in self.contacts.neighbours}
        self._channels: dict[str, Channel] = {}
        self._certified: set[Certificate] = set()

    def _channel(self, address: str) -> Channel:
        if address not in self._keys:
            raise GarbageError("not from a device that it knows")
        if address not in self._channels:
            self._channels[address] = self._signer.channel(self._keys[address])
        return self._channels[address]

    def seal(self, to: str, lane: Lane, message: Direct) -> Publish:
        name = topic(self._trust.token.fleet, to, lane)
        return Publish(name, seal_direct(self._channel(to), name, self.address, message))

    def open(self, lane: Lane, event: Received) -> tuple[str, Direct]:
        """With its sender. Raises `GarbageError` unless it is for this device and this job."""
        sender, name = sender_of(event.payload), topic(self._trust.token.fleet, self.address, lane)
        if (message := open_direct(self._channel(sender), name, event.payload)).job != self.job:
            raise GarbageError("it is for another job")
        return sender, message

    def announce(self, beacon: Beacon) -> Publish:
        return Publish(site_topic(self._trust.token.fleet), sign_beacon(self._signer, beacon))

    def admit(self, event: Received) -> tuple[str, Beacon]:
        """Raises `GarbageError` unless it is from a device that the aggregator has certified."""
        beacon, token = read_beacon(self._signer.scheme, event.payload), self._trust.token
        shown, sender = beacon.certificate, address_of(beacon.certificate.key)
        if beacon.job != self.job or sender == self.address or sender in self.contacts.barred:
            raise GarbageError("not from a peer")
        if shown not in self._certified:
            signed = shown.signed(token.fleet, self.job)
            self._signer.scheme.verify(token.key, shown.signature, signed)
            self._certified.add(shown)
            self._keys[sender] = shown.exchange_key
        return sender, beacon
