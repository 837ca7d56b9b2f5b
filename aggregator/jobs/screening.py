"""Keeps each device's class means, and leaves out of gradient rounds any that has swapped labels.

Such a device is still asked to train, so it is back with its first update after a repair.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from aggregator.jobs.participants import Participants
from aggregator.jobs.polls import Poll
from aggregator.jobs.settings import JobSettings
from covey.algorithms.class_means import looks_for_swaps, read_means
from covey.revision import Revision, RevisionStore
from covey.solver.swaps import ClassMeans, find_swaps
from covey.state.records import Records
from covey.wire.answers import Update
from covey.wire.instructions import Train

_MEANS, _NEW = "class means/", "unscreened/"
_SAMPLE = 100
"""So many devices stand for a larger fleet. Addresses are hashes, so the first are a fair few."""


@dataclass(frozen=True)
class Screening:
    """Devices are judged when a round closes, so the order of their updates does not matter."""

    _settings: JobSettings
    _participants: Participants
    _revisions: RevisionStore
    _records: Records

    def admits(self, address: str, update: Update, revision: Revision) -> bool:
        """Takes in any new means. False if the device is left out, and nothing has changed."""
        if not looks_for_swaps(self._settings.job):
            return True
        if update.class_means:
            self._records.put(_MEANS + address, (revision.graph, update.class_means))
            self.judge_again(address)
        return bool(update.class_means or not self._participants[address].record.left_out)

    def judge_again(self, address: str) -> None:
        self._records.put(_NEW + address, True)

    def forget(self, address: str) -> None:
        """The others may have been judged by its means."""
        if self._records.get_bytes(_MEANS + address) is not None:
            self._records.delete(_MEANS + address)
            self.judge_again(address)

    def screen(self, polls: Sequence[Poll]) -> None:
        """Strike from a round the updates of those that are left out."""
        if not isinstance(round := polls[-1].subject, Train):
            return
        participants = self._participants
        if not looks_for_swaps(self._settings.job):
            if participants.left_out():
                participants.leave_out({})
        elif new := self._addresses(_NEW):
            revision = self._revisions[round.revision]
            sample = self._read(self._addresses(_MEANS)[:_SAMPLE], revision)
            others = {*new, *(each.address for each in participants.left_out())} - sample.keys()
            judged = sample | self._read(others, revision)
            participants.leave_out(find_swaps(judged, [*sample.values()], revision.profile.classes))
            self._records.delete_all(_NEW)
        for poll in polls:
            struck = [each for each in participants.left_out() if poll.strike(each.address)]
            participants.count_discarded(struck)

    def _addresses(self, prefix: str) -> list[str]:
        return sorted(key.removeprefix(prefix) for key in self._records.names(prefix))

    def _read(self, addresses: Iterable[str], revision: Revision) -> dict[str, ClassMeans]:
        """Those of another graph are of other classes, or in other units."""
        found = {}
        for address in addresses:
            graph, content = self._records.get(_MEANS + address, tuple[bytes, bytes]) or (b"", b"")
            if graph == revision.graph and (means := read_means(content, revision.profile)):
                found[address] = means
        return found
