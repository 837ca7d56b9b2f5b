"""A round's answers, as its algorithm reads them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from aggregator.jobs.contributions import ContributionStore
from aggregator.jobs.participants import Participants
from aggregator.jobs.polls import Poll
from covey.algorithms.algorithm import Contributions, MeanUpdate
from covey.job.traits import Trait
from covey.revision import RevisionStore
from covey.stages.stage import ServerHalf, read_findings
from covey.wire.instructions import Query


@dataclass(frozen=True)
class PolledAnswers:
    """The open polls' answers, with the stages undone."""

    _polls: list[Poll]
    _stages: ServerHalf
    _rounds_done: int
    _participants: Participants
    _revisions: RevisionStore
    _kept: ContributionStore | None
    """None if only this round's answers count."""

    def mean(self) -> MeanUpdate:
        merged = self._stages.merge(self._polls, self._rounds_done)
        self._participants.count_doubts(merged.doubts)
        return replace(merged.mean, delta=merged.mean.delta.astype(np.float32))

    def sums(self) -> Iterator[np.ndarray]:
        return (each for poll in self._polls for each in self._stages.sums(poll))

    def contributions(self) -> Contributions:
        (poll,) = self._polls
        assert isinstance(poll.subject, Query)
        if Trait.EACH_ANSWER in self._stages.hides:
            return {"": partial(np.asarray, next(self.sums()))}
        if self._kept:
            return self._kept.including(poll, poll.subject)
        found = read_findings(poll, self._revisions)
        return {member.address: partial(np.asarray, numbers) for member, numbers in found}
