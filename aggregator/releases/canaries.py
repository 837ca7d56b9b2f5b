"""A staged rollout's decisions: who gets a release next, and whether those who have it are well."""

import math

from aggregator.context import Context
from aggregator.devices.roster import Device
from aggregator.releases.catalogue import Entry


def present(devices: list[Device], by: float) -> list[Device]:
    """Those that could take a release by then."""
    return [each for each in devices if each.reachable(by) and not each.short_of_bytes]


def recruit(context: Context, canaries: set[str], share: float, entry: Entry) -> list[str] | None:
    """The devices that bring the canaries up to a share of the fleet; None if none is there."""
    by = context.now + context.patience
    fleet = present(context.members(entry.cohort), by)
    others = [each for each in fleet if each.address not in canaries]
    wanted = max(0, math.ceil(share * len(fleet)) - (len(fleet) - len(others)))
    scorers = [each for each in others if each.can_work(by, scoring=True)]
    pool = scorers if len(scorers) >= wanted else others
    return context.sample(pool, wanted, f"canary {entry.serial}") if fleet else None


def losses(canaries: list[Device], late: list[Device], release: int, margin: float) -> str:
    """Why the release must go back, if more than the margin's share refused it or fell silent.

    Links drop for many reasons, so a large group may lose a few.
    """
    refusals = {d.name: d.refused[1] for d in canaries if d.refused and d.refuses(release)}
    silent = [each.name for each in canaries if each.silent and not each.revoked]
    lost = sorted({*refusals, *silent, *(each.name for each in late)})
    if len(lost) <= margin * len(canaries):
        return ""
    if refusals:
        return "the canary {} refused it: {}".format(*min(refusals.items()))
    return f"{len(lost)} of {len(canaries)} canaries went silent, such as {lost[0]}"


class Watch:
    """What a stage's canaries have come to, kept as each reports, so that none is walked."""

    def __init__(self, canaries: list[Device], release: int, by: float) -> None:
        self._release, self._by = release, by
        self.awaited: set[str] = set()
        """Those that have yet to install it, and still might."""
        self.lost: set[str] = set()
        for device in canaries:
            self.reconsider(device)

    def reconsider(self, device: Device) -> None:
        refuses = device.refuses(self._release)
        awaited = device.release != self._release and not refuses and present([device], self._by)
        lost = refuses or (device.silent and not device.revoked)
        (self.awaited.add if awaited else self.awaited.discard)(device.address)
        (self.lost.add if lost else self.lost.discard)(device.address)
