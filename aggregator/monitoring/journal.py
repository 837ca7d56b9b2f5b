"""Each round's figures, for charts. An endless job keeps the newest, and thins out the rest."""

import msgspec

from covey.state.records import Records

_RECENT = 1000
_THINNED = 100


class Round(msgspec.Struct, frozen=True):
    round: int
    closed: float
    """Seconds since 1970."""
    loss: float | None
    merged: int
    chosen: int
    spent: int
    """The fleet's bytes so far, both ways."""
    dense: int


def _key(round: int) -> str:
    return f"journal/{round:012}"


def write_round(records: Records, entry: Round) -> None:
    records.put(_key(entry.round), entry)
    for age, kept_every in ((_RECENT, _THINNED), (_RECENT * _THINNED, 0)):
        old = entry.round - age
        if old > 0 and (not kept_every or old % kept_every):
            records.delete(_key(old))


def read_rounds(records: Records, after: int = 0) -> list[Round]:
    return [records.need(key, Round) for key in records.names("journal/") if key > _key(after)]
