"""Labels from the centre: each device's ranges, which are sent until it has them.

They are filed by the device's name. A gateway gets those of every name that is not enrolled here,
as only it knows who is at its site.
"""

from collections.abc import Mapping, Sequence

from aggregator.jobs.participants import Participant, Participants
from covey.revision import id_of
from covey.state.records import Records
from covey.wire.labels import OWN, LabelRange, pack_labels

_PREFIX, _IDS = "labels/", "label ids"


class CentreLabels:
    """The one writer of a job's label ranges."""

    def __init__(self, participants: Participants, records: Records) -> None:
        self._participants, self._records = participants, records
        self._ids = records.get(_IDS, dict[str, bytes]) or {}
        self._for_sites: bytes | None = None

    def _ranges(self, name: str) -> list[LabelRange]:
        return self._records.get(_PREFIX + name, list[LabelRange]) or []

    def add(self, ranges: Mapping[str, Sequence[LabelRange]]) -> None:
        """A range replaces an earlier one with the same start."""
        for name, new in ranges.items():
            merged = sorted({each.start: each for each in (*self._ranges(name), *new)}.values())
            self._records.put(_PREFIX + name, merged)
            self._ids[name] = id_of(pack_labels({OWN: merged}))
        self._save()

    def forget(self, name: str) -> None:
        if self._ids.pop(name, None):
            self._records.delete(_PREFIX + name)
            self._save()

    def _save(self) -> None:
        self._records.put(_IDS, self._ids)
        self.on_joined()

    def on_joined(self) -> None:
        self._for_sites = None

    def strangers(self, names: Sequence[str]) -> list[str]:
        known = {each.name for each in self._participants.by_address.values()}
        return [name for name in names if name not in known]

    def id_for(self, participant: Participant) -> bytes:
        """Empty if it has none."""
        if not (self._ids and participant.device.gateway):
            return self._ids.get(participant.name, b"")
        if self._for_sites is None:
            self._for_sites = (
                id_of(self.content_for(participant)) if self.strangers([*self._ids]) else b""
            )
        return self._for_sites

    def content_for(self, participant: Participant) -> bytes:
        if not participant.device.gateway:
            return pack_labels({OWN: self._ranges(participant.name)})
        return pack_labels({name: self._ranges(name) for name in self.strangers(sorted(self._ids))})
