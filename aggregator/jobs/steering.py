"""Carries out an operator's request about releases, and says what was done."""

from aggregator.controls import Approve, Pin, Rollback, Unpin
from aggregator.jobs.releases import ReleaseRecord, ReleaseStore
from aggregator.jobs.rollout import Rollout
from aggregator.jobs.rounds import Rounds
from covey.errors import InputError


def steer_releases(
    control: Rollback | Pin | Unpin | Approve,
    releases: ReleaseStore,
    rollout: Rollout,
    rounds: Rounds,
) -> str:
    match control:
        case Rollback(to=None) if not releases.live and rollout.current and rollout.current.release:
            rollout.go_live(None, "an operator rolled it back")
            return "the first release is withdrawn, and none is live"
        case Rollback():
            entry = _rollback_target(control, releases, rollout)
            rollout.go_live(entry, "an operator rolled it back")
            if not control.reset_training:
                return f"release {entry.number} is live"
            rounds.reset(entry)
            rollout.skip_to(rounds.progress.round)
            return f"release {entry.number} is live, and any further rounds start from its weights"
        case Pin():
            entry = (
                _live(releases) if control.release is None else releases.numbered(control.release)
            )
            if (current := rollout.current) and current is not entry and not current.cohort:
                rollout.reopen()
            if control.release is None:  # The cohorts keep their models too.
                rollout.withdraw(f"an operator pinned release {entry.number}")
            else:
                rollout.go_live(entry, f"an operator pinned release {entry.number}")
            rollout.pin(True)
            return f"release {entry.number} is live, and stays so until `covey unpin`"
        case Unpin():
            rollout.pin(False)
            live, catalogue = releases.live, releases.catalogue
            if live and catalogue.overruled and live.number < catalogue.numbers:
                return (
                    f"new releases may ship again. Release {live.number} stays live until then; "
                    "`covey rollback N` makes any other live"
                )
            return "new releases may ship again"
        case Approve():
            return f"release {rollout.approve().number} is rolling out"


def _live(releases: ReleaseStore) -> ReleaseRecord:
    if releases.live is None:
        raise InputError("no release is live yet", "`covey releases` shows each candidate.")
    return releases.live


def _rollback_target(control: Rollback, releases: ReleaseStore, rollout: Rollout) -> ReleaseRecord:
    if control.to is not None:
        return releases.numbered(control.to)
    live = _live(releases)
    if (rollout.current and rollout.current.release) or releases.catalogue.cohorts:
        return live  # The newest release is still on its way out, or is a cohort's: undo that.
    entries = [each for each in releases.entries.values() if not each.cohort]
    earlier = [each for each in entries if each.state == "superseded" and each.serial < live.serial]
    if not earlier:
        raise InputError(
            f"release {live.number} has no earlier release to go back to",
            "`covey releases` lists those that are kept; name one: `covey rollback N`.",
        )
    return earlier[-1]
