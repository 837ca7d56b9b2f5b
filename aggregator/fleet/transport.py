"""Seals and sends the fleet's messages, opens what arrives, and counts each device's bytes."""

from dataclasses import dataclass

from aggregator.fleet import outdated
from aggregator.fleet.keys import FleetKeys
from aggregator.fleet.roster import Device, Roster
from covey.errors import GarbageError
from covey.events import Publish, Received
from covey.wire import cost, topics
from covey.wire.chunks import size_of
from covey.wire.envelope import Channel, Signer
from covey.wire.fragments import payload_sizes
from covey.wire.handshake import JoinRequest, key_offer, open_join
from covey.wire.instructions import masking_bytes, room_for
from covey.wire.messages import Flag, Join, Message, Order, Report, Welcome
from covey.wire.roots import pack_chain
from covey.wire.topics import Lane, topic

_MOST_FOR_CONNECTING = 1000


@dataclass(frozen=True, slots=True)
class LoginsChanged:
    """An effect: a supervised broker must learn who may connect."""


class Transport:
    """The fleet's key, and the messages that wait for the next commit."""

    def __init__(self, roster: Roster, signer: Signer, keys: FleetKeys) -> None:
        self._roster, self.signer = roster, signer
        self.use_keys(keys)
        self.packet_limit = 0
        self._effects: list[Publish | LoginsChanged] = []
        self._channels: dict[str, Channel] = {}
        self._offer = key_offer(signer, roster.id)
        self._request: JoinRequest | None = None
        """The last one. Its sender may be a stranger, who is to be told why it can't join."""

    def use_keys(self, keys: FleetKeys) -> None:
        self._version, self.chain = keys.version, pack_chain(keys.chain)

    def offer_chain(self, address: str, lane: Lane) -> None:
        self._publish(address, Publish(topic(self._roster.id, address, lane), self.chain), "enrol")

    def drain(self) -> list[Publish | LoginsChanged]:
        effects, self._effects = self._effects, []
        return effects

    def reload_logins(self) -> None:
        self._effects.append(LoginsChanged())

    def send(self, address: str, message: Message, kind: str, job: int = 0) -> None:
        """It counts as that kind of traffic, of that job.

        It is lost if the device has given no exchange key, as nothing goes out unsealed.
        """
        lane = Lane.WELCOME if isinstance(message, Welcome) else Lane.DOWN
        name, request = topic(self._roster.id, address, lane), self._request
        if lane == Lane.WELCOME and request and topics.address_of(request.join.key) == address:
            self._publish(address, Publish(name, request.channel.seal(name, message)), kind)
        elif self.chain and self._roster.devices[address].keys < self._version:
            self.offer_chain(address, lane)  # It may not have the key to open anything else.
        elif channel := self._channel(self._roster.devices[address]):
            self._publish(address, Publish(name, channel.seal(name, message)), kind, job)

    def offer_key(self, address: str) -> None:
        name = topic(self._roster.id, address, Lane.WELCOME)
        self._publish(address, Publish(name, self._offer), "enrol")

    def _publish(self, address: str, message: Publish, kind: str, job: int = 0) -> None:
        if device := self._roster.devices.get(address):
            size, receipts = self._bytes_of(message)
            self._roster.count(device, kind, receipts, size, job)
        self._effects.append(message)

    def _bytes_of(self, message: Publish | Received) -> tuple[int, int]:
        """Those of its packets, and of their PUBACKs."""
        if not self.packet_limit:
            return cost.publish_bytes(message.topic, len(message.payload)), cost.PUBACK_BYTES
        sizes = payload_sizes(message.topic, len(message.payload), self.packet_limit)
        sent = sum(cost.publish_bytes(message.topic, size) for size in sizes)
        return sent, cost.PUBACK_BYTES * len(sizes)

    def _channel(self, device: Device) -> Channel | None:
        if device.exchange_key and device.address not in self._channels:
            self._channels[device.address] = self.signer.channel(device.exchange_key)
        return self._channels.get(device.address)

    def open(self, event: Received, device: Device) -> Message:
        """Raises `GarbageError` unless that device sealed it."""
        if (channel := self._channel(device)) is None:
            raise GarbageError("not from a device that has given its exchange key")
        opened = channel.open(event.topic, event.payload)
        device.keys = self._version
        return opened

    def open_join(self, event: Received) -> Join:
        """Raises `GarbageError` unless it is a join request from the key that it names."""
        if outdated.is_outdated(event):
            return outdated.read_join(event)
        self._request = open_join(self.signer, event.topic, event.payload)
        return self._request.join

    def keep_channel(self, device: Device) -> None:
        """The last join request was this device's, and has been granted."""
        assert self._request is not None and self._request.join.key == device.key
        device.exchange_key = self._request.exchange_key
        self._channels[device.address] = self._request.channel

    def count_received(self, device: Device, event: Received, kind: str, job: int) -> None:
        self._roster.count(device, kind, *self._bytes_of(event), job)

    def count_link(self, device: Device, report: Report, most_pings: float) -> None:
        """What the device says its link cost: only as much as is credible, as all pay for it."""
        before, usage, hello = device.usage, report.usage, bool(report.flags & Flag.HELLO)
        if usage is None:
            return
        most = round(2 * most_pings * cost.PING.up) + hello * _MOST_FOR_CONNECTING
        claims = usage.link_up - before.link_up, usage.link_down - before.link_down
        up, down = (min(max(claim, 0), most) for claim in claims)
        self._roster.count(device, "link", up, down)
        device.usage = usage

    def note_spare(self, device: Device, job: int, spare: int | None) -> None:
        account = device.account(job)
        account.spare = spare
        if spare is not None:  # Even the smallest instruction costs this.
            account.needs_bytes = max(account.needs_bytes, cost.billed_exchange(0))

    def can_afford(self, device: Device, order: Order) -> bool:
        """Whether the device's budget covers the order and its answer. If not, it sits out."""
        account = device.account(order.job)
        if account.spare is None or not (order.instruction or order.paths):
            return True
        carried = sum(map(size_of, order.blobs)) + masking_bytes(order.instruction)
        billed = cost.billed_exchange(carried + room_for(order.instruction))
        account.needs_bytes = billed if billed > account.spare else 0
        return not account.needs_bytes
