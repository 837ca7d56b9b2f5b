"""Each release as an operator sees it: where it came from, and its file."""

import msgspec

from aggregator.jobs.releases import ReleaseRecord, ReleaseStore
from aggregator.moments import moment
from covey.errors import InputError
from covey.state.records import Records


class Lineage(msgspec.Struct):
    """One candidate or release, as `covey releases --json` gives it."""

    release: int | None
    round: int
    state: str
    reason: str | None
    created: str
    metrics: dict[str, float]
    contributors: list[str]
    job_hash: str
    file_hash: str | None
    cohort: str | None
    untried: bool
    revision: int
    evidence: str | None
    proposed: str | None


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
