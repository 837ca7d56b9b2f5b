"""Decides when a job should follow its plant: for a new class, or as its live score has fallen."""

import math
from dataclasses import dataclass

import msgspec

from aggregator.jobs.live_quality import is_falling, pooled, reports_on, unknown_classes
from aggregator.jobs.participants import Participants
from aggregator.jobs.releases import ReleaseRecord
from covey.classes import ENOUGH_WINDOWS, other_classes
from covey.events import Clock
from covey.logs.names import listed
from covey.state.records import Records

_SECONDS_A_DEVICE, _LEAST_SECONDS = 0.002, 1.0
_DAY = 86400.0


class _Tried(msgspec.Struct):
    """What has been acted on, so that the same evidence never starts the same work twice."""

    classes: dict[str, int] = {}
    """The windows of each, or under the name "", how many devices had any."""
    release: int = 0
    labelled: int = 0
    at: float = 0.0


@dataclass(eq=False)
class Following:
    """Looks through the devices' reports a little after any of them has changed."""

    _participants: Participants
    _records: Records
    _clock: Clock

    def __post_init__(self) -> None:
        self._tried = self._records.get("followed", _Tried) or _Tried()
        self.wake_at = math.inf
        self.look_soon()

    def look_soon(self) -> None:
        wait = max(_LEAST_SECONDS, _SECONDS_A_DEVICE * len(self._participants.by_address))
        self.wake_at = min(self.wake_at, self._clock.now + wait)

    def is_due(self) -> bool:
        if due := self._clock.now >= self.wake_at:
            self.wake_at = math.inf
        return due

    def new_classes(self, classes: tuple[str, ...], least_devices: int) -> str:
        """Why the model should be compiled again, with more classes; empty if it should not."""
        parts = [x.record for x in self._participants.enrolled() if not x.record.passed_over]
        counts, tried = unknown_classes(parts), self._tried.classes
        found = {
            x: counts[x] for x in other_classes(counts, classes) if counts[x] >= ENOUGH_WINDOWS
        }
        if not counts:  # Under masks a device names none, and a sum must not show whose they are.
            flagged = sum(each.reported.new_class for each in parts)
            found[""] = flagged * (flagged >= least_devices)
        if not found.get("", 1):
            self._save(classes={name: count for name, count in tried.items() if name})
        if not any(count >= 2 * tried.get(name, 0.5) for name, count in found.items()):
            return ""
        self._save(classes=tried | found)
        return f"devices have labelled {'a new class' if '' in found else listed([*found])}"

    def fall(self, live: ReleaseRecord, *, classifies: bool) -> str:
        """Why it should train again. After one try, that takes twice the labels, or a day."""
        now, tried = self._clock.now, self._tried
        reports = reports_on((x.record for x in self._participants.enrolled()), {live.number})
        if not is_falling(reports, live.metrics, classifies=classifies):
            return ""
        labelled = pooled([*reports.values()], now).labelled
        more = labelled >= 2 * tried.labelled > 0
        later = abs(now - tried.at) >= _DAY and labelled > tried.labelled
        if tried.release == live.number and not (more or later):
            return ""
        self._save(release=live.number, labelled=labelled, at=now)
        return f"the live score of release {live.number} has fallen"

    def _save(self, **fields: object) -> None:
        self._tried = msgspec.structs.replace(self._tried, **fields)
        self._records.put_if_changed("followed", self._tried)
