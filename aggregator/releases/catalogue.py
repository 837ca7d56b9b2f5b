"""Every kept candidate and release, with its lineage."""

import hashlib
from typing import Literal

import msgspec

from covey.errors import InputError
from covey.job import Job
from covey.state.records import Records
from covey.wire.messages import Release

State = Literal["scoring", "rejected", "held", "canary", "live", "superseded", "rolled back"]


class Entry(msgspec.Struct):
    serial: int
    round: int
    weights: bytes
    job_hash: str
    contributors: list[str]
    """The devices merged since the candidate before."""
    created: float
    state: State = "scoring"
    reason: str = ""
    metrics: dict[str, float] = {}
    release: Release | None = None
    """It gets a number, and a file, only by passing the gate."""
    metadata: dict[str, str] = {}
    """What its scores add to its file: an anomaly threshold."""
    cohort: str = ""
    """Such as "city=oslo", if it is not for the whole fleet."""

    @property
    def number(self) -> int:
        return self.release.number if self.release else 0

    @property
    def title(self) -> str:
        title = f"release {self.number}" if self.release else f"round {self.round}'s candidate"
        return f"{title} for {self.cohort}" if self.cohort else title


def job_hash(job: Job) -> str:
    return hashlib.sha256(msgspec.json.encode(job, order="sorted")).hexdigest()


class Catalogue:
    def __init__(self, records: Records) -> None:
        self._records = records
        entries = (records.need(key, Entry) for key in records.names("entry/"))
        self.entries = {entry.serial: entry for entry in entries}

    def save(self, entry: Entry) -> None:
        self.entries[entry.serial] = entry
        self._records.put(f"entry/{entry.serial:012}", entry)

    def mark(self, entry: Entry, state: State, reason: str = "") -> None:
        entry.state, entry.reason = state, reason
        self.save(entry)

    def numbered(self, number: int) -> Entry:
        kept = {entry.number: entry for entry in self.entries.values() if entry.release}
        if number not in kept:
            raise InputError(
                f"there is no release {number}",
                f"These are kept: {', '.join(map(str, kept))}." if kept else "There is none yet.",
            )
        return kept[number]

    def prune(self, keep: int) -> None:
        """Those that failed never push out a release that a rollback might want."""
        for state in ("rejected", "superseded", "rolled back"):
            for entry in [each for each in self.entries.values() if each.state == state][:-keep]:
                del self.entries[entry.serial]
                self._records.delete(f"entry/{entry.serial:012}")

    def weights_kept(self) -> set[bytes]:
        """Those of each release, and of the newest candidate."""
        entries = list(self.entries.values())
        return {entry.weights for entry in entries if entry.release or entry is entries[-1]}
