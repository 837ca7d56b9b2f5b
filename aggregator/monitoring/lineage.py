"""Each release as an operator sees it: where it came from, and its file."""

import msgspec

from aggregator.monitoring.device_status import moment
from aggregator.releases.catalogue import Catalogue, Entry
from aggregator.stored import Pipeline
from covey.errors import InputError
from covey.state.records import Records


class Lineage(msgspec.Struct):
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
        )
        for entry in Catalogue(records).entries.values()
    ]


def find_release(records: Records, number: int | None = None) -> Entry:
    """By default the live one."""
    catalogue, live = Catalogue(records), records.need("pipeline", Pipeline).live
    if number is None and not live:
        raise InputError("no release is live yet", "`covey status` shows how far training is.")
    return catalogue.entries[live] if number is None else catalogue.numbered(number)


def read_model(records: Records, number: int | None = None) -> bytes:
    return render_entry(records, find_release(records, number))


def render_entry(records: Records, entry: Entry) -> bytes:
    from aggregator.rounds.history import History
    from covey.wire.setup import unpack_kit

    kit, weights = unpack_kit(records.need_bytes("kit")), History(records).weights(entry.weights)
    return kit.render(weights, entry.number, entry.metadata)
