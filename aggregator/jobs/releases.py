"""Every kept candidate and release, with its lineage, and which of them is live."""

import hashlib
from collections.abc import Callable
from typing import Literal

import msgspec

from covey.errors import InputError
from covey.job import Job
from covey.operator_log import OperatorLog
from covey.state.records import Records
from covey.wire.messages import Release

FORGOTTEN = "(forgotten)"
_MOST_UNRECORDED = 100_000
State = Literal["scoring", "rejected", "held", "canary", "live", "superseded", "rolled back"]


class ReleaseRecord(msgspec.Struct):
    """A candidate, and if it passed the gate, its release."""

    serial: int
    round: int
    weights: bytes
    job_hash: str
    contributors: list[str]
    """The devices merged since the candidate before."""
    created: float
    revision: bytes = b""
    """That which it was trained with, is judged with, and will be served with."""
    state: State = "scoring"
    reason: str = ""
    metrics: dict[str, float] = {}
    release: Release | None = None
    """It gets a number, and a file, only by passing the gate."""
    metadata: dict[str, str] = {}
    """What its scores add to its file: an anomaly threshold."""
    cohort: str = ""
    """Such as "city=oslo", if it is not for the whole fleet."""
    untried: bool = False
    """It was held for approval, and no device has run it."""
    revision_number: int = 1
    classes: tuple[str, ...] = ()
    evidence: str = ""
    """What the gate's verdict rests on."""
    proposed: str = ""
    """The file that it came from, if it was not trained here."""
    reserved: int = 0
    """A proposal's number, which it has from the start."""

    @property
    def number(self) -> int:
        return self.release.number if self.release else self.reserved

    @property
    def title(self) -> str:
        title = f"release {self.number}" if self.number else f"round {self.round}'s candidate"
        return f"{title} for {self.cohort}" if self.cohort else title


class Catalogue(msgspec.Struct):
    """The counters, and the serials that are live; 0 is none."""

    serials: int = 0
    numbers: int = 0
    live: int = 0
    cohorts: dict[str, int] = {}
    """For each cohort that does not have the fleet's."""
    overruled: bool = False
    """An operator chose the live release, so no cohort's model is made from it."""
    unrecorded: int = 0
    """The highest number that a device was found to serve, of those given since a backup."""


def job_hash(job: Job) -> str:
    return hashlib.sha256(msgspec.json.encode(job, order="sorted")).hexdigest()


class ReleaseStore:
    """The one writer of release records."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self.catalogue = records.get("catalogue", Catalogue) or Catalogue()
        self.entries = {each.serial: each for each in records.each("entry/", ReleaseRecord)}

    @property
    def live(self) -> ReleaseRecord | None:
        return self.entries.get(self.catalogue.live)

    @property
    def newest(self) -> ReleaseRecord | None:
        return self.entries.get(self.catalogue.serials)

    def live_for(self, cohort: str) -> ReleaseRecord | None:
        return self.entries.get(self.catalogue.cohorts.get(cohort) or self.catalogue.live)

    def numbered(self, number: int) -> ReleaseRecord:
        kept = {entry.number: entry for entry in self.entries.values() if entry.release}
        if number not in kept:
            raise InputError(
                f"there is no release {number}",
                f"These are kept: {', '.join(map(str, kept))}." if kept else "There is none yet.",
            )
        return kept[number]

    def weights_kept(self) -> set[bytes]:
        """Those of each release, and of the newest candidate."""
        entries = list(self.entries.values())
        return {entry.weights for entry in entries if entry.release or entry is entries[-1]}

    def add(self, entry: ReleaseRecord, classes: tuple[str, ...]) -> None:
        entry.classes = classes
        self.catalogue.serials = max(self.catalogue.serials, entry.serial)
        self.entries[entry.serial] = entry
        self._save(entry)

    def score(
        self,
        entry: ReleaseRecord,
        metrics: dict[str, float],
        metadata: dict[str, str],
        evidence: str,
    ) -> None:
        entry.metrics, entry.metadata, entry.evidence = metrics, metadata, evidence
        self._save(entry)

    def next_number(self) -> int:
        self.catalogue.numbers += 1
        self._records.make_final()
        return self.catalogue.numbers

    def on_served(self, number: int) -> None:
        """A restored folder learns from its devices which numbers are taken."""
        if 0 < number - self.catalogue.numbers <= _MOST_UNRECORDED:
            self.catalogue.numbers = self.catalogue.unrecorded = number
            self._records.put("catalogue", self.catalogue)

    def gave(self, number: int) -> bool:
        """Whether that release came from these records."""
        kept = any(each.number == number for each in self.entries.values())
        return kept or self.catalogue.unrecorded < number <= self.catalogue.numbers

    def issue(
        self,
        entry: ReleaseRecord,
        metadata: dict[str, str],
        render: Callable[[int, dict[str, str]], bytes],
    ) -> None:
        """Give a candidate its number, and the hash of the file that `render` makes of it."""
        number, entry.metadata = entry.reserved or self.next_number(), entry.metadata | metadata
        digest = hashlib.sha256(render(number, entry.metadata)).digest()
        entry.release = Release(
            number, entry.weights, digest, entry.metadata, revision=entry.revision
        )
        self._save(entry)

    def mark(self, entry: ReleaseRecord, state: State, reason: str = "") -> None:
        entry.state, entry.reason = state, reason
        entry.untried = state == "held" or (entry.untried and state == "rolled back")
        self._save(entry)

    def make_live(self, entry: ReleaseRecord | None, overruled: str, log: OperatorLog) -> None:
        """`overruled` says why, if the gate did not choose it: newer releases are rolled back."""
        catalogue, cohort = self.catalogue, entry.cohort if entry else ""
        # The cohorts' models were made from the fleet's, and go with it.
        replaced = (
            [catalogue.cohorts.get(cohort, 0)]
            if cohort
            else [catalogue.live, *catalogue.cohorts.values()]
        )
        for live in filter(None, map(self.entries.get, replaced)):
            older = entry is None or entry.serial < live.serial
            self.mark(live, "rolled back" if older else "superseded", overruled if older else "")
        if entry and cohort:
            catalogue.cohorts[cohort] = entry.serial
        else:
            catalogue.live, catalogue.cohorts = entry.serial if entry else 0, {}
            catalogue.overruled = bool(overruled)
        self._records.put("catalogue", catalogue)
        self._records.make_final()
        if entry:
            self.mark(entry, "live")
            log.notice(f"{entry.title} is live (round {entry.round})")

    def forget_contributor(self, name: str) -> None:
        for entry in (each for each in self.entries.values() if name in each.contributors):
            entry.contributors = [
                FORGOTTEN if each == name else each for each in entry.contributors
            ]
            self._save(entry)

    def prune(self, keep: int) -> None:
        """Those that failed never push out a release that a rollback might want."""
        for state in ("rejected", "superseded", "rolled back"):
            for entry in [each for each in self.entries.values() if each.state == state][:-keep]:
                del self.entries[entry.serial]
                self._records.delete(f"entry/{entry.serial:012}")

    def _save(self, entry: ReleaseRecord) -> None:
        self._records.put(f"entry/{entry.serial:012}", entry)
        self._records.put("catalogue", self.catalogue)
