"""Each release as an operator sees it: where it came from, and its file."""

import msgspec

from aggregator.jobs.releases import ReleaseRecord, ReleaseStore
from aggregator.moments import moment
from covey.errors import InputError
from covey.state.records import Records


class Lineage(msgspec.Struct):
    """One candidate or release, as `covey releases --json` gives it."""

    release: int | None
    """Its number, once it has passed the gate."""
    round: int
    state: str
    """`scoring`, `rejected`, `held`, `canary`, `live`, `superseded` or `rolled back`."""
    reason: str | None
    created: str
    metrics: dict[str, float]
    """Its scores at the gate."""
    contributors: list[str]
    """The devices merged since the candidate before; for a solved head, all that are in it."""
    job_hash: str
    file_hash: str | None
    """SHA-256, as is `job_hash`."""
    cohort: str | None
    untried: bool
    """It was held for approval, and no device has run it."""
    revision: int
    evidence: str | None
    """How sure the gate was, in words."""
    proposed: str | None
    """Its file's name, if it came from `covey propose`."""


def read_lineage(records: Records) -> list[Lineage]:
    return [
        Lineage(
            entry.number or None,
            entry.round,
            entry.state,
            entry.reason or None,
            moment(entry.created),
            entry.metrics,
            entry.contributors,
            entry.job_hash,
            entry.release.digest.hex() if entry.release else None,
            entry.cohort or None,
            entry.untried,
            entry.revision_number,
            entry.evidence or None,
            entry.proposed or None,
        )
        for entry in ReleaseStore(records).entries.values()
    ]


def find_release(records: Records, number: int | None = None) -> ReleaseRecord:
    """By default the live one."""
    releases = ReleaseStore(records)
    if number is not None:
        return releases.numbered(number)
    if releases.live is None:
        raise InputError("no release is live yet", "`covey status` shows how far training is.")
    return releases.live


def read_model(records: Records, number: int | None = None) -> bytes:
    return render_entry(records, find_release(records, number))


def render_entry(records: Records, entry: ReleaseRecord) -> bytes:
    """With the revision that it was trained and judged with."""
    from aggregator.jobs.history import History
    from covey.revision import RevisionStore

    revisions, weights = RevisionStore(records), History(records).weights(entry.weights)
    revisions.load()
    return revisions[entry.revision].render(weights, entry.number, entry.metadata)
