"""Fetches large answers in chunks, a bounded number at a time: the aggregator's credit."""

import itertools
import math

from msgspec.structs import replace

from aggregator.context import Context
from aggregator.devices.roster import Device
from covey.wire.answers import Cargo, Update
from covey.wire.chunks import WINDOW, Download, discard_chunks, handle_of
from covey.wire.envelope import GarbageError
from covey.wire.fields import Ref
from covey.wire.messages import Chunk

_MAX_ACTIVE = 499 // WINDOW  # Brokers drop what overflows a subscriber's queue.


class Uploads:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._queue: dict[str, tuple[Cargo, Download]] = {}

    def __contains__(self, device: Device) -> bool:
        return device.address in self._queue

    def kind(self, address: str) -> str:
        """Of traffic."""
        return "update" if isinstance(self._queue[address][0], Update) else "query"

    def _active(self) -> list[tuple[str, Download]]:
        if not self._queue:
            return []
        first = itertools.islice(self._queue.items(), _MAX_ACTIVE)
        return [(address, download) for address, (_, download) in first]

    @property
    def wake_at(self) -> float:
        if not self._queue:
            return math.inf
        return min((download.retry_at for _, download in self._active()), default=math.inf)

    def begin(self, device: Device, update: Cargo, ref: Ref, *, reconnected: bool) -> Cargo | None:
        known = self._queue.get(device.address)
        if known is None or known[0] != update:
            download = Download(self._context.records, f"chunk/{device.address}/", ref)
            self._queue[device.address] = update, download
        elif reconnected:
            known[1].ask_again()
        return self._finish(device)

    def on_chunk(self, device: Device, chunk: Chunk) -> Cargo | None:
        _, download = self._queue[device.address]
        if chunk.digest == handle_of(download.ref):
            download.add(chunk, self._context.now)
        return self._finish(device)

    def _finish(self, device: Device) -> Cargo | None:
        """The update once all of it is here: with its payload, if that is what was offered."""
        update, download = self._queue[device.address]
        if not download.complete:
            return None
        try:
            return replace(update, payload=download.content())
        except GarbageError:
            return update
        finally:
            del self._queue[device.address]
            discard_chunks(self._context.records, f"chunk/{device.address}/")

    def pause(self, device: Device) -> None:
        """Free an absent device's place. Its chunks stay, in case it comes back in time."""
        self._queue.pop(device.address, None)

    def abandon(self, addresses: list[str]) -> None:
        """Of these devices' uploads, drop those that no poll waits for any more."""
        context = self._context
        for address in addresses:
            known = self._queue.get(address)
            poll = context.polls.get(known[0].task) if known else None
            if poll is None or address not in poll.unanswered:
                self._queue.pop(address, None)
                discard_chunks(context.records, f"chunk/{address}/")

    def advance(self) -> None:
        context = self._context
        for address, download in self._active():
            if download.due(context.now):
                device = context.roster.devices[address]
                device.sent += 1
                context.send(address, download.want(device.sent, context.now), self.kind(address))
