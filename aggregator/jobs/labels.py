"""Labels from the centre: each device's ranges, which are sent until it has them.

They are filed by the device's name, which for one behind a gateway is GATEWAY/DEVICE.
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
        self._for_sites: dict[str, bytes] = {}

    def _ranges(self, name: str) -> list[LabelRange]:
        return self._records.get(_PREFIX + name, list[LabelRange]) or []

    def add(self, ranges: Mapping[str, Sequence[LabelRange]]) -> None:
        """A range replaces an earlier one with the same start."""
        for name, new in ranges.items():
            merged = sorted({each.start: each for each in (*self._ranges(name), *new)}.values())
            self._records.put(_PREFIX + name, merged)
            self._ids[name] = id_of(pack_labels({OWN: merged}))
        self._save()

    def forget(self, name: str) -> bool:
        """True if it had any, here or behind a gateway."""
        found = [x for x in self.strangers([*self._ids]) if x.endswith(f"/{name}")]
        for each in (found := [name] if name in self._ids else found):
            del self._ids[each]
            self._records.delete(_PREFIX + each)
            self._save()
        return bool(found)

    def _save(self) -> None:
        self._records.put(_IDS, self._ids)
        self._for_sites = {}

    def strangers(self, names: Sequence[str]) -> list[str]:
        known = {each.name for each in self._participants.by_address.values()}
        return [name for name in names if name not in known]

    def id_for(self, participant: Participant) -> bytes:
        """Empty if it has none."""
        if not (self._ids and participant.device.gateway):
            return self._ids.get(participant.name, b"")
        if (site := participant.name) not in self._for_sites:
            ranges = self._at(site)
            self._for_sites[site] = id_of(pack_labels(ranges)) if ranges else b""
        return self._for_sites[site]

    def _at(self, site: str) -> dict[str, list[LabelRange]]:
        names = sorted(x for x in self._ids if x.startswith(f"{site}/"))
        return {name.removeprefix(f"{site}/"): self._ranges(name) for name in names}

    def content_for(self, participant: Participant) -> bytes:
        name = participant.name
        return pack_labels(
            self._at(name) if participant.device.gateway else {OWN: self._ranges(name)}
        )
