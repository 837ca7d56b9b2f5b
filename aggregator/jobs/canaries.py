"""A staged rollout's decisions: who gets a release next, and whether those who have it are well."""

import math
from collections.abc import Container

from aggregator.jobs.participants import Participant, Participants
from aggregator.jobs.releases import ReleaseRecord
from covey.revision import Revision

LONGEST_DEFAULT_SOAK = 600.0
"""Any longer, and good releases are often lost to canaries whose links drop meanwhile."""


def default_soak(trained_seconds: float, waiting: int) -> float:
    """It grows with what is at stake, so a first try waits seconds and a working fleet minutes."""
    return min(LONGEST_DEFAULT_SOAK, max(trained_seconds / 20, waiting / 2))


def recruit(
    participants: Participants,
    canaries: set[str],
    share: float,
    entry: ReleaseRecord,
    revision: Revision,
    by: float,
) -> list[str] | None:
    """The devices that bring the canaries up to a share of the fleet; None if none is there."""
    fleet = [x for x in participants.members(entry.cohort) if x.present(by) and x.can_run(revision)]
    others = [each for each in fleet if each.address not in canaries]
    wanted = max(0, math.ceil(share * len(fleet)) - (len(fleet) - len(others)))
    scorers = [each for each in others if each.can_score(by) and not each.reported.stopped]
    among = scorers if len(scorers) >= wanted else others
    return participants.sample(among, wanted, f"canary {entry.serial}") if fleet else None


def went_silent(canary: Participant) -> bool:
    return canary.device.silent and not canary.device.revoked


def failure(canary: Participant, release: int, stopped_before: Container[str]) -> str:
    """What the canary itself says is wrong with the release."""
    said = canary.reported
    if said.refused and canary.refuses(release):
        return f"the canary {canary.name} refused it: {said.refused[1]}"
    if said.stopped and said.release == release and canary.address not in stopped_before:
        return f"the predictions of the canary {canary.name} stopped: {said.stopped}"
    return ""


def reason_to_roll_back(
    canaries: list[Participant], late: list[Participant], failures: dict[str, str], margin: float
) -> str:
    """Empty unless more than the margin's share have `failures`, by name, or fell silent.

    Links drop for many reasons, so a large group may lose a few.
    """
    lost = sorted({*failures, *(each.name for each in (*filter(went_silent, canaries), *late))})
    if len(lost) <= margin * len(canaries):
        return ""
    if failures:
        return failures[min(failures)]
    return f"{len(lost)} of {len(canaries)} canaries went silent, such as {lost[0]}"


class CanaryWatch:
    """What a stage's canaries have come to, kept as each reports, so that none is walked."""

    def __init__(
        self, canaries: list[Participant], release: int, by: float, stopped_before: set[str]
    ) -> None:
        self._release, self._by, self._stopped_before = release, by, stopped_before
        self.awaited: set[str] = set()
        """Those that have yet to install it, and still might."""
        self.lost: set[str] = set()
        for canary in canaries:
            self.reconsider(canary)

    def reconsider(self, canary: Participant) -> None:
        refuses = canary.refuses(self._release)
        awaited = (
            canary.reported.release != self._release and not refuses and canary.present(self._by)
        )
        (self.awaited.add if awaited else self.awaited.discard)(canary.address)
        lost = failure(canary, self._release, self._stopped_before) or went_silent(canary)
        (self.lost.add if lost else self.lost.discard)(canary.address)
