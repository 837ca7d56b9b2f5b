"""Large objects that devices have been offered, kept in memory for them to fetch in chunks."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from covey.wire.chunks import as_blob, handle_of
from covey.wire.fields import Blob, Ref

_IDLE_SECONDS = 900.0
_MAX_BYTES = 64 << 20
_ALWAYS_KEPT = 6
_MAX_OBJECTS = 256


@dataclass(slots=True)
class _Item:
    blob: Ref
    content: bytes
    used: float


class Shelf:
    """A device that asks for what has gone is told so, and gets a new order."""

    def __init__(self) -> None:
        self._items: dict[Hashable, _Item] = {}
        self._keys: dict[bytes, Hashable] = {}
        self._inline: dict[Hashable, bytes] = {}
        """Those small enough to ride in an order, so that each is made once."""

    def offer(self, key: Hashable, make: Callable[[], bytes], now: float) -> Blob:
        if (inline := self._inline.get(key)) is not None:
            return inline
        if key not in self._items:
            self._evict(now)
            content = make()
            blob = as_blob(content)
            if not isinstance(blob, Ref):
                if len(self._inline) >= _MAX_OBJECTS:
                    del self._inline[next(iter(self._inline))]
                self._inline[key] = blob
                return blob
            self._items[key] = _Item(blob, content, now)
        return self._touch(key, now).blob

    def fetch(self, handle: bytes, now: float) -> bytes | None:
        key = self._keys.get(handle)
        return self._touch(key, now).content if key in self._items else None

    def _touch(self, key: Hashable, now: float) -> _Item:
        item = self._items[key] = self._items.pop(key)
        # Two keys may have one content, and so one handle. The key used last is evicted last.
        item.used, self._keys[handle_of(item.blob)] = now, key
        return item

    def _evict(self, now: float) -> None:
        size = sum(len(item.content) for item in self._items.values())
        while len(self._items) > _ALWAYS_KEPT:
            key, item = next(iter(self._items.items()))
            crowded = size > _MAX_BYTES or len(self._items) > _MAX_OBJECTS
            if not crowded and item.used > now - _IDLE_SECONDS:
                break
            size -= len(self._items.pop(key).content)
            if self._keys.get(handle := handle_of(item.blob)) == key:
                del self._keys[handle]
