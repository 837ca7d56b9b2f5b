"""Each device's newest answer to an algorithm that solves from all of them at once."""

from dataclasses import dataclass
from functools import partial
from typing import TypeGuard

import numpy as np

from aggregator.jobs.participants import Participants
from aggregator.jobs.polls import Poll
from covey.algorithms import kind_of
from covey.algorithms.algorithm import Contributions, SumAlgorithm
from covey.revision import RevisionStore
from covey.sampling import by_name
from covey.state.records import Records
from covey.wire.answers import Findings
from covey.wire.instructions import DataInstruction, Query

_PREFIX, _REVISION, _UNSOLVED = "contribution/", "contributions/revision", "contributions/unsolved"


def is_kept(instruction: DataInstruction) -> TypeGuard[Query]:
    """Whether it asks for contributions."""
    kind = kind_of(instruction) if isinstance(instruction, Query) else None
    return isinstance(kind, SumAlgorithm) and kind.keeps_answers


@dataclass(eq=False)
class ContributionStore:
    """They are kept as they came, and added up afresh: so one is taken out exactly."""

    _participants: Participants
    _revisions: RevisionStore
    _records: Records

    @property
    def unsolved(self) -> bool:
        """Whether one has come or gone since they were last used."""
        return bool(self._records.get(_UNSOLVED, bool))

    def on_solved(self) -> None:
        self._records.delete(_UNSOLVED)

    def follow(self, revision: bytes) -> None:
        """Sums of other windows are of no use."""
        if (self._records.get(_REVISION, bytes) or b"") != revision:
            self._records.put(_REVISION, revision)
            self.forget()

    def forget(self) -> None:
        for key in self._records.names(_PREFIX):
            self._records.delete(key)
        self._records.delete(_UNSOLVED)
        self._participants.forget_contributions(self._participants.by_address)

    def remove(self, address: str) -> None:
        if self._records.get_bytes(_PREFIX + address) is not None:
            self._records.delete(_PREFIX + address)
            self._records.put(_UNSOLVED, True)
            self._participants.forget_contributions([address])

    def including(self, poll: Poll | None, query: Query) -> Contributions:
        """All of them by address, in the order of the devices' names, once the poll's are kept."""
        kind, revision = kind_of(query), self._revisions[query.revision]
        for member, answer in poll.answers() if poll else ():
            assert isinstance(answer, Findings) and isinstance(answer.payload, bytes)
            self._records.put_bytes(_PREFIX + member.address, answer.payload)
            self._records.put(_UNSOLVED, True)
            self._participants.count_contributed([member])

        def read(address: str) -> np.ndarray:
            return kind.read(self._records.need_bytes(_PREFIX + address), query, revision)

        kept = (
            self._participants[key.removeprefix(_PREFIX)] for key in self._records.names(_PREFIX)
        )
        return {each.address: partial(read, each.address) for each in by_name(kept)}
