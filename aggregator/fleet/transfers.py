"""Objects too large for one message: those that devices fetch, and those fetched from devices."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from aggregator.fleet.presence import Presence
from aggregator.fleet.roster import Device
from aggregator.fleet.transport import Transport
from covey.errors import GarbageError
from covey.events import Clock
from covey.state.records import Records
from covey.wire.answers import PayloadAnswer, Update
from covey.wire.chunks import WINDOW, Download, as_blob, discard_chunks, handle_of
from covey.wire.fields import Blob, Ref
from covey.wire.messages import Chunk

_IDLE_SECONDS = 900.0
_MAX_BYTES = 64 << 20
_ALWAYS_KEPT = 6
_MAX_OBJECTS = 256
_MAX_ACTIVE = 499 // WINDOW  # Brokers drop what overflows a subscriber's queue.


@dataclass(slots=True)
class CachedObject:
    """A large object that some device has been offered."""

    ref: Ref
    content: bytes
    kind: str
    """Of traffic."""
    used: float = 0.0


class ObjectCache:
    """Keeps offered objects in memory. A device that finds one gone gets a new order."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._objects: dict[Hashable, CachedObject] = {}
        self._keys: dict[bytes, Hashable] = {}
        self._inline: dict[Hashable, bytes] = {}
        """Those small enough to ride in an order, so that each is made once."""

    def offer(self, key: Hashable, make: Callable[[], bytes], kind: str) -> Blob:
        if (inline := self._inline.get(key)) is not None:
            return inline
        if key not in self._objects:
            self._evict()
            content = make()
            blob = as_blob(content)
            if not isinstance(blob, Ref):
                if len(self._inline) >= _MAX_OBJECTS:
                    del self._inline[next(iter(self._inline))]
                self._inline[key] = blob
                return blob
            self._objects[key] = CachedObject(blob, content, kind)
        return self._touch(key).ref

    def fetch(self, handle: bytes) -> CachedObject | None:
        key = self._keys.get(handle)
        return self._touch(key) if key in self._objects else None

    def _touch(self, key: Hashable) -> CachedObject:
        cached = self._objects[key] = self._objects.pop(key)
        # Two keys may have one content, and so one handle. The key used last is evicted last.
        cached.used, self._keys[handle_of(cached.ref)] = self._clock.now, key
        return cached

    def _evict(self) -> None:
        size = sum(len(each.content) for each in self._objects.values())
        while len(self._objects) > _ALWAYS_KEPT:
            key, cached = next(iter(self._objects.items()))
            crowded = size > _MAX_BYTES or len(self._objects) > _MAX_OBJECTS
            if not crowded and cached.used > self._clock.now - _IDLE_SECONDS:
                break
            size -= len(self._objects.pop(key).content)
            if self._keys.get(handle := handle_of(cached.ref)) == key:
                del self._keys[handle]


@dataclass(frozen=True, slots=True)
class _Fetch:
    device: Device
    answer: PayloadAnswer
    download: Download

    @property
    def kind(self) -> str:
        return "update" if isinstance(self.answer, Update) else "query"


class AnswerFetcher:
    """Fetches one job's large answers in chunks, a bounded number at a time."""

    def __init__(
        self, job: int, records: Records, transport: Transport, presence: Presence, clock: Clock
    ) -> None:
        self._job, self._records, self._transport = job, records, transport
        self._presence, self._clock = presence, clock
        self._queue: dict[str, _Fetch] = {}

    def __contains__(self, device: Device) -> bool:
        return device.address in self._queue

    def awaits(self, device: Device, chunk: Chunk) -> bool:
        fetch = self._queue.get(device.address)
        return fetch is not None and chunk.digest == handle_of(fetch.download.ref)

    def kind(self, device: Device) -> str:
        """Of traffic."""
        return self._queue[device.address].kind

    def _active(self) -> Iterable[_Fetch]:
        return itertools.islice(self._queue.values(), _MAX_ACTIVE)

    @property
    def wake_at(self) -> float:
        return min(each.download.retry_at for each in self._active()) if self._queue else math.inf

    def begin(
        self, device: Device, answer: PayloadAnswer, ref: Ref, *, reconnected: bool
    ) -> PayloadAnswer | None:
        known = self._queue.get(device.address)
        if known is None or known.answer != answer:
            download = Download(self._records, f"chunk/{device.address}/", ref)
            self._queue[device.address] = _Fetch(device, answer, download)
        elif reconnected:
            known.download.ask_again()
        return self._finish(device)

    def on_chunk(self, device: Device, chunk: Chunk) -> PayloadAnswer | None:
        self._queue[device.address].download.add(chunk, self._clock.now)
        return self._finish(device)

    def _finish(self, device: Device) -> PayloadAnswer | None:
        """The answer once all of it is here: with its payload, if that is what was offered."""
        fetch = self._queue[device.address]
        if not fetch.download.complete:
            return None
        try:
            return replace(fetch.answer, payload=fetch.download.content())
        except GarbageError:
            return fetch.answer
        finally:
            self._drop(device.address)

    def _drop(self, address: str) -> None:
        self._queue.pop(address, None)
        discard_chunks(self._records, f"chunk/{address}/")

    def pause(self, device: Device) -> None:
        """Free an absent device's place. Its chunks stay, in case it comes back in time."""
        self._queue.pop(device.address, None)

    def abandon(self, addresses: Iterable[str], awaited: Callable[[str, int], object]) -> None:
        """Of these devices' transfers, drop those that no poll waits for any more."""
        for address in addresses:
            known = self._queue.get(address)
            if known is None or not awaited(address, known.answer.id):
                self._drop(address)

    def advance(self) -> None:
        now = self._clock.now
        for fetch in self._active():
            if fetch.download.due(now):
                want = fetch.download.want(self._presence.next_seq(fetch.device), now)
                self._transport.send(fetch.device.address, want, fetch.kind, self._job)
