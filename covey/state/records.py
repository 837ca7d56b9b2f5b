"""A core's view of its state: named records, with writes held back for a `Save` effect."""

from collections import defaultdict
from typing import Protocol, TypeVar, runtime_checkable

import msgspec

from covey.errors import CoveyError
from covey.events import Save

T = TypeVar("T")

_FEW_ROWS = 256


class DamagedStateError(CoveyError):
    """What was stored can't be read back."""


class Store(Protocol):
    """Where records are kept: a state folder's database, or the simulator's memory."""

    def get(self, key: str) -> bytes | None: ...

    def names(self, prefix: str) -> list[str]: ...

    def apply(self, save: Save) -> None: ...


@runtime_checkable
class BulkStore(Protocol):
    """One for which many reads at once cost less than each by itself."""

    def under(self, prefix: str) -> list[tuple[str, bytes]]: ...


class MemoryStore:
    """The simulator's disk."""

    def __init__(self) -> None:
        self.rows: dict[str, bytes] = {}
        self._families: dict[str, set[str]] | None = None
        """Keys by their first part, once there are too many to look through."""

    def get(self, key: str) -> bytes | None:
        return self.rows.get(key)

    def names(self, prefix: str) -> list[str]:
        if self._families is None and len(self.rows) > _FEW_ROWS:
            self._families = defaultdict(set)
            for key in self.rows:
                self._families[key.partition("/")[0]].add(key)
        family, slash, _ = prefix.partition("/")
        keys = self._families[family] if self._families and slash else self.rows
        return sorted(key for key in keys if key.startswith(prefix))

    def apply(self, save: Save) -> None:
        for key, value in save.writes.items():
            if value is None:
                self.rows.pop(key, None)
            else:
                self.rows[key] = value
            if self._families is not None:
                family = self._families[key.partition("/")[0]]
                (family.discard if value is None else family.add)(key)


class Records:
    """Reads fall through to the store, so that large records need not stay in memory."""

    def __init__(self, store: Store) -> None:
        self._store, self._scope = store, ""
        self._writes: dict[str, bytes | None] = {}
        self._last_put: dict[str, bytes] = {}
        self._final = [False]
        """Shared with its parts, as the writes are."""

    def within(self, prefix: str) -> "Records":
        """Those whose keys start so, by the rest of their keys. Writes commit with this one's."""
        part = Records(self._store)
        part._scope, part._writes, part._final = self._scope + prefix, self._writes, self._final
        return part

    def get_bytes(self, key: str) -> bytes | None:
        key = self._scope + key
        return self._writes[key] if key in self._writes else self._store.get(key)

    def need_bytes(self, key: str) -> bytes:
        raw = self.get_bytes(key)
        if raw is None:
            raise _damaged(key, "is missing")
        return raw

    def get(self, key: str, kind: type[T]) -> T | None:
        return None if self.get_bytes(key) is None else self.need(key, kind)

    def need(self, key: str, kind: type[T]) -> T:
        return _decoded(key, self.need_bytes(key), kind)

    def each(self, prefix: str, kind: type[T]) -> list[T]:
        """In the order of their keys."""
        if self._writes or not isinstance(self._store, BulkStore):
            return [self.need(key, kind) for key in self.names(prefix)]
        return [_decoded(key, raw, kind) for key, raw in self._store.under(self._scope + prefix)]

    def names(self, prefix: str) -> list[str]:
        prefix, start = self._scope + prefix, len(self._scope)
        keys = {*self._store.names(prefix), *(k for k in self._writes if k.startswith(prefix))}
        return sorted(key[start:] for key in keys if self._writes.get(key, b"") is not None)

    def put_bytes(self, key: str, value: bytes) -> None:
        self._writes[self._scope + key] = value

    def put(self, key: str, record: object) -> None:
        self._writes[self._scope + key] = msgspec.msgpack.encode(record)

    def put_if_changed(self, key: str, record: object) -> None:
        """For a small record that is changed in place, and offered after every event."""
        encoded = msgspec.msgpack.encode(record)
        if self._last_put.get(key) != encoded:
            self._last_put[key] = self._writes[self._scope + key] = encoded

    def delete(self, key: str) -> None:
        self._writes[self._scope + key] = None

    def delete_all(self, prefix: str = "") -> None:
        for key in self.names(prefix):
            self.delete(key)

    def make_final(self) -> None:
        """For the next `Save`: see there."""
        self._final[0] = True

    def drain(self) -> list[Save]:
        if not self._writes:
            return []
        save, self._final[0] = Save(self._writes.copy(), self._final[0]), False
        self._writes.clear()
        return [save]


def _decoded(key: str, raw: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(raw, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _damaged(key, f"can't be read ({error})") from None


def _damaged(key: str, fault: str) -> DamagedStateError:
    return DamagedStateError(
        f'the state folder is damaged: its record "{key}" {fault}', "Restore it from a backup."
    )
