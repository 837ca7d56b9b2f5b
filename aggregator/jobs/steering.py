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
        case Rollback():
            return _roll_back(control, releases, rollout, rounds)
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


def _roll_back(control: Rollback, releases: ReleaseStore, rollout: Rollout, rounds: Rounds) -> str:
    """The weights that it undoes go on training, and would win the gate again. So it pins."""
    shipping = rollout.current if rollout.current and rollout.current.release else None
    first = control.to is None and shipping and not releases.live
    entry = None if first else _rollback_target(control, releases, rollout)
    # To turn down a release that waits for approval moves no device, and the next will wait too.
    turns_down = shipping and shipping.state == "held" and entry is releases.live
    rollout.go_live(entry, "an operator rolled it back")
    text = f"release {entry.number} is live" if entry else "the first release is withdrawn"
    if not turns_down:
        rollout.pin(True)
        text += (
            ", and stays so until `covey unpin`"
            if entry
            else ", and none ships until `covey unpin`"
        )
    if entry and control.reset_training:
        rounds.reset(entry)
        rollout.skip_to(rounds.progress.round)
        text += ". Any further rounds start from its weights"
    return text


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
