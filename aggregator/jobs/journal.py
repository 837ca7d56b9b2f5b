"""Each round's figures, for charts. An endless job keeps the newest, and thins out the rest."""

from typing import TYPE_CHECKING

import msgspec

from aggregator.jobs.records import Progress
from aggregator.moments import moment
from covey.events import Clock
from covey.operator_log import OperatorLog
from covey.state.records import Records

if TYPE_CHECKING:  # `covey status` reads the journal, and starts sooner without the job's code.
    from aggregator.jobs.participants import Participant, Participants

_RECENT = 1000
_THINNED = 100


class Round(msgspec.Struct, frozen=True):
    """One merged round, as it is stored."""

    round: int
    closed: float
    """Seconds since 1970."""
    loss: float | None
    merged: int
    chosen: int
    spent: int
    """The job's bytes so far, both ways."""
    dense: int


class RoundStatus(msgspec.Struct):
    """A round as the API gives it."""

    round: int
    closed: str
    """When it was merged."""
    train_loss: float | None
    merged: int
    """Updates, of the `chosen` devices."""
    chosen: int
    bytes: int
    """The fleet's so far, beside what float32 would have sent."""
    dense: int

    @classmethod
    def of(cls, each: Round) -> "RoundStatus":
        counts = each.merged, each.chosen, each.spent, each.dense
        return cls(each.round, moment(each.closed), each.loss, *counts)


def _key(round: int) -> str:
    return f"journal/{round:012}"


def write_round(records: Records, entry: Round, after: int) -> None:
    """`after` is the last round written, since a gateway is not chosen for every one."""
    records.put(_key(entry.round), entry)
    for age, kept_every in ((_RECENT, _THINNED), (_RECENT * _THINNED, 0)):
        for old in range(max(after - age, 0) + 1, min(entry.round - age, after) + 1):
            if not kept_every or old % kept_every:
                records.delete(_key(old))


def read_rounds(records: Records, after: int = 0) -> list[Round]:
    return [records.need(key, Round) for key in records.names("journal/") if key > _key(after)]


class Journal:
    """Counts a merged round: in each device's record, in the journal and in the log."""

    def __init__(
        self, participants: "Participants", records: Records, clock: Clock, log: OperatorLog
    ) -> None:
        self._participants = participants
        self._records = records
        self._clock = clock
        self._log = log

    def count(
        self,
        before: Progress,
        round: int,
        loss: float | None,
        merged: "list[Participant]",
        asked: int,
    ) -> None:
        participants, cohort = self._participants, before.cohort
        participants.count_merged(merged, None if cohort else round)
        if not cohort:
            spent, dense = participants.spent, participants.dense
            entry = Round(round, self._clock.now, loss, len(merged), asked, spent, dense)
            write_round(self._records, entry, before.round)
        self._log.notice(
            f"{cohort}, " * bool(cohort)
            + f"round {round}: merged {len(merged)} of {asked} updates"
            + ("" if loss is None else f", loss {loss:.4g}")
        )
