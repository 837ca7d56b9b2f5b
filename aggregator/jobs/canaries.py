"""A staged rollout's decisions: who gets a release next, and whether those who have it are well."""

import math

from aggregator.jobs.participants import Participant, Participants
from aggregator.jobs.releases import ReleaseRecord


def recruit(
    participants: Participants, canaries: set[str], share: float, entry: ReleaseRecord, by: float
) -> list[str] | None:
    """The devices that bring the canaries up to a share of the fleet; None if none is there."""
    fleet = [each for each in participants.members(entry.cohort) if each.present(by)]
    others = [each for each in fleet if each.address not in canaries]
    wanted = max(0, math.ceil(share * len(fleet)) - (len(fleet) - len(others)))
    scorers = [each for each in others if each.can_score(by)]
    among = scorers if len(scorers) >= wanted else others
    return participants.sample(among, wanted, f"canary {entry.serial}") if fleet else None


def went_silent(canary: Participant) -> bool:
    return canary.device.silent and not canary.device.revoked


def reason_to_roll_back(
    canaries: list[Participant], late: list[Participant], release: int, margin: float
) -> str:
    """Empty unless more than the margin's share refused the release or fell silent.

    Links drop for many reasons, so a large group may lose a few.
    """
    refusals = {
        c.name: c.reported.refused[1] for c in canaries if c.reported.refused and c.refuses(release)
    }
    lost = sorted({*refusals, *(each.name for each in (*filter(went_silent, canaries), *late))})
    if len(lost) <= margin * len(canaries):
        return ""
    if refusals:
        return "the canary {} refused it: {}".format(*min(refusals.items()))
    return f"{len(lost)} of {len(canaries)} canaries went silent, such as {lost[0]}"


class CanaryWatch:
    """What a stage's canaries have come to, kept as each reports, so that none is walked."""

    def __init__(self, canaries: list[Participant], release: int, by: float) -> None:
        self._release, self._by = release, by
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
        (self.lost.add if refuses or went_silent(canary) else self.lost.discard)(canary.address)
