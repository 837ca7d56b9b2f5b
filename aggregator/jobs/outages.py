"""Merges what a site has learned by itself exactly once, whichever of its devices bring it.

Each sends all the site's progress in that outage. What has been merged of it is on record, so a
later update counts only for the rounds that came after.
"""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from covey.codec import Codec, from_bytes, to_bytes
from covey.state.records import Records
from covey.wire.answers import SiteUpdate

_MERGED, _ORDER = "outage/", "outages"
_KEPT_BYTES, _LEAST_KEPT = 256 << 20, 16


class _Merged(msgspec.Struct, array_like=True):
    rounds: int
    progress: bytes = b""
    """Empty once it has made room for newer ones. No more of that outage is then merged."""


class Outages:
    """The one writer of those records."""

    def __init__(self, records: Records) -> None:
        self._records = records

    def _merged(self, outage: bytes) -> _Merged | None:
        return self._records.get(_MERGED + outage.hex(), _Merged)

    def new_in(self, update: SiteUpdate, codec: Codec) -> SiteUpdate | None:
        """The part that has not been merged, if there is any."""
        if (merged := self._merged(update.outage)) is None:
            return update
        if update.rounds <= merged.rounds or len(merged.progress) != codec.lossless_bytes:
            return None
        assert isinstance(update.payload, bytes)
        rest = codec.decode(update.payload) - from_bytes(merged.progress)
        return replace(update, payload=to_bytes(rest))

    def on_merged(self, updates: Iterable[SiteUpdate], codec: Codec) -> list[int]:
        """In the commit that closes their round. Returns how far each outage is now merged."""
        furthest = {each.outage: each for each in sorted(updates, key=lambda x: x.rounds)}
        for outage, update in furthest.items():
            assert isinstance(update.payload, bytes)
            progress, before = codec.decode(update.payload), self._merged(outage)
            progress += from_bytes(before.progress) if before and before.progress else 0
            self._records.put(_MERGED + outage.hex(), _Merged(update.rounds, to_bytes(progress)))
        if furthest:
            order = [*dict.fromkeys([*furthest, *(self._records.get(_ORDER, list[bytes]) or ())])]
            kept = max(_LEAST_KEPT, _KEPT_BYTES // max(codec.lossless_bytes, 1 << 16))
            for outage in order[kept:]:
                self._records.put(_MERGED + outage.hex(), _Merged(0))
            self._records.put(_ORDER, order[:kept])
        return [each.rounds for each in furthest.values()]
