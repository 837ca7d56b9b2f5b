"""Signs and sends the fleet's messages, checks what arrives, and counts each device's bytes."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from aggregator.fleet.roster import Device, Roster
from covey.errors import GarbageError
from covey.events import Publish, Received
from covey.wire import cost, topics
from covey.wire.answers import Answer
from covey.wire.chunks import size_of
from covey.wire.envelope import Signer, peek, unseal
from covey.wire.instructions import masking_bytes, room_for
from covey.wire.messages import Join, Message, Order, Report, Usage, Welcome
from covey.wire.topics import Lane, topic

_MOST_FOR_CONNECTING = 1000


@dataclass(frozen=True, slots=True)
class LoginsChanged:
    """An effect: a supervised broker must learn who may connect."""


class Transport:
    """The fleet's key, and the messages that wait for the next commit."""

    def __init__(self, roster: Roster, signer: Signer) -> None:
        self._roster, self.signer = roster, signer
        self._effects: list[Publish | LoginsChanged] = []
        self._opened: dict[Received, Message] = {}

    def drain(self) -> list[Publish | LoginsChanged]:
        effects, self._effects = self._effects, []
        return effects

    def reload_logins(self) -> None:
        self._effects.append(LoginsChanged())

    def send(self, address: str, message: Message, kind: str) -> None:
        """`kind` is the kind of traffic that it counts as."""
        lane = Lane.WELCOME if isinstance(message, Welcome) else Lane.DOWN
        name = topic(self._roster.id, address, lane)
        payload = self.signer.seal(name, message)
        if device := self._roster.devices.get(address):
            size = cost.publish_bytes(name, len(payload))
            self._roster.count(device, kind, cost.PUBACK_BYTES, size)
        self._effects.append(Publish(name, payload))

    def open(self, event: Received, key: bytes) -> Message:
        """Raises `GarbageError` unless that key signed it."""
        opened = self._opened.pop(event, None) if self._opened else None
        return opened or unseal(event.topic, event.payload, key, self.signer.scheme)

    def open_join(self, event: Received) -> Join:
        """Raises `GarbageError` unless it is a join request from the key that it names."""
        join = peek(event.payload)
        if (
            not isinstance(join, Join)
            or topics.address_of(join.key) != topics.parse(event.topic)[0]
        ):
            raise GarbageError("not a join request")
        self.open(event, join.key)
        return join

    def open_batch(self, events: Iterable[Received]) -> list[tuple[str, Answer]]:
        """Check a batch's signatures ahead of `open`. Returns its answers, with their addresses.

        The work is the same, but one check's code and tables stay in the processor's cache. With
        the like for the updates' checks, that saves a quarter of an update's cost.
        """
        self._opened, answers = {}, []
        for event in events:
            address, lane = topics.parse(event.topic)
            if lane == Lane.UP and (device := self._roster.devices.get(address)):
                with contextlib.suppress(GarbageError):
                    message = self._opened[event] = self.open(event, device.key)
                    if isinstance(message, Report) and message.answer:
                        answers.append((address, message.answer))
        return answers

    def count_received(self, device: Device, event: Received, kind: str) -> None:
        size = cost.publish_bytes(event.topic, len(event.payload))
        self._roster.count(device, kind, size, cost.PUBACK_BYTES)

    def count_link(self, device: Device, usage: Usage, most_pings: float, hello: bool) -> None:
        """What the device says its link cost: only as much as is credible, as all pay for it."""
        before = device.usage
        most = round(2 * most_pings * cost.PING.up) + hello * _MOST_FOR_CONNECTING
        claims = usage.link_up - before.link_up, usage.link_down - before.link_down
        up, down = (min(max(claim, 0), most) for claim in claims)
        self._roster.count(device, "link", up, down)
        device.usage = usage
        if usage.spare is not None:  # Even the smallest instruction costs this.
            device.needs_bytes = max(device.needs_bytes, cost.billed_exchange(0))

    def can_afford(self, device: Device, order: Order) -> bool:
        """Whether the device's budget covers the order and its answer. If not, it sits out."""
        if device.usage.spare is None or not (order.instruction or order.paths):
            return True
        carried = sum(map(size_of, order.blobs)) + masking_bytes(order.instruction)
        billed = cost.billed_exchange(carried + room_for(order.instruction))
        device.needs_bytes = billed if billed > device.usage.spare else 0
        return not device.needs_bytes
