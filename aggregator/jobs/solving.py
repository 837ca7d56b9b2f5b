"""Whom a round asks, and when it counts, if its algorithm keeps each device's answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aggregator.jobs.contributions import ContributionStore
from aggregator.jobs.participants import Participant, Participants
from aggregator.jobs.polls import Poll, Polls
from aggregator.jobs.settings import JobSettings
from covey.errors import CoveyError
from covey.job.traits import Trait

_MOST_THIN_ROUNDS = 3


@dataclass(frozen=True)
class Solving:
    """Only devices with new data are asked. A sum that hides them is taken again from all."""

    _settings: JobSettings
    _participants: Participants
    _polls: Polls
    _contributions: ContributionStore

    @property
    def _hidden(self) -> bool:
        return Trait.EACH_ANSWER in self._polls.stages.hides

    @property
    def _takes_a_sample(self) -> bool:
        return len(self._participants.trainers()) > self._settings.job.train.devices_per_round

    def to_ask(self, trainers: Sequence[Participant], revision: bytes) -> Sequence[Participant]:
        self._contributions.follow(revision)
        changed = self._participants.trainers(with_news=True)
        if not self._hidden:
            return changed
        return trainers if len(changed) >= self._polls.stages.least_devices else []

    def check_change(self, poll: Poll) -> None:
        """A masked sum that is much like the last would show whoever made the difference."""
        if poll.exchange.needs_data and not self._takes_a_sample:
            changed = sum(each.owes_sums for each, _ in poll.answers())
            if changed < self._polls.stages.least_devices:
                raise CoveyError("too few of the devices with new data have answered")

    def check_turnout(self, poll: Poll, failures: int) -> None:
        """For the first round, which may be the only one. Masks have their own quorum."""
        few = len(poll.answered) < min(0.5, self._settings.job.train.quorum) * poll.asked
        if few and not poll.exchange.has_steps and failures < _MOST_THIN_ROUNDS:
            raise CoveyError("most of the devices did not answer in time; trying again")

    def on_solved(self, answered: list[Participant], left_out: Mapping[str, str]) -> None:
        participants = self._participants
        if self._hidden:  # It replaces the last sum. A sample stands for all.
            within = list(participants.trainers()) if self._takes_a_sample else answered
            participants.forget_contributions(participants.by_address)
            participants.count_contributed(within)
        participants.leave_out(left_out)
        self._contributions.on_solved()
