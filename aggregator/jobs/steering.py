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
    _refuse_if_stale(control, releases, rollout)
    match control:
        case Rollback():
            return _roll_back(control, releases, rollout, rounds)
        case Pin():
            entry = (
                _live(releases) if control.release is None else releases.numbered(control.release)
            )
            if (
                (current := rollout.current)
                and current is not entry
                and not (current.cohort or current.proposed)
            ):
                rollout.reopen()
            if control.release is None:  # The cohorts keep their models too.
                rollout.withdraw(f"an operator pinned release {entry.number}")
                text = _is_live(entry)
            else:
                text = _put_on(entry, rollout, f"an operator pinned release {entry.number}")
            rollout.pin(True)
            return text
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


def _refuse_if_stale(
    control: Rollback | Pin | Unpin | Approve, releases: ReleaseStore, rollout: Rollout
) -> None:
    """The fleet may have moved on since the operator looked."""
    live = None if isinstance(control, Approve) else control.live
    shipping = control.shipping if isinstance(control, Rollback) else None
    shipping = control.release if isinstance(control, Approve) else shipping
    for meant, entry, place in (
        (live, releases.live, "live"),
        (shipping, rollout.current, "on its way"),
    ):
        if meant and meant != (number := entry.number if entry else 0):
            now = f"release {number}" if number else "none"
            raise InputError(
                f"release {meant} is not {place}: {now} is",
                "Nothing was changed. `covey releases` shows how each one stands.",
            )


def _is_live(entry: ReleaseRecord) -> str:
    return f"release {entry.number} is live, and stays so until `covey unpin`"


def _put_on(entry: ReleaseRecord, rollout: Rollout, reason: str) -> str:
    if entry.untried or entry.state == "held":
        rollout.try_out(entry, reason)
        return (
            f"release {entry.number} has never run, so it goes to the canaries first. No other "
            "ships until `covey unpin`"
        )
    rollout.go_live(entry, reason)
    return _is_live(entry)


def _roll_back(control: Rollback, releases: ReleaseStore, rollout: Rollout, rounds: Rounds) -> str:
    """The weights that it undoes go on training, and would win the gate again. So it pins."""
    shipping = rollout.current if rollout.current and rollout.current.release else None
    first = control.to is None and shipping and not releases.live
    entry = None if first else _rollback_target(control, releases, rollout)
    if entry and control.reset_training and not rounds.can_train_on(entry):
        raise InputError(
            f"training can't go on from release {entry.number}, as its model is not the job's",
            "Leave out --reset-training, or first apply the job as it was then.",
        )
    reason = "an operator rolled it back"
    if shipping and shipping.state == "held" and entry is releases.live:
        # That moves no device, and the next release will wait too. So it pins nothing.
        rollout.withdraw("an operator turned it down")
        text = f"release {shipping.number} is turned down"
    else:
        undone = f"release {shipping.number} is withdrawn" if shipping else ""
        if entry:
            text = _put_on(entry, rollout, reason)
            text = f"{undone}; {text}" if shipping and shipping is not entry else text
        else:
            rollout.go_live(None, reason)
            text = f"{undone}, and none ships until `covey unpin`"
        rollout.pin(True)
    if entry and control.reset_training:
        rounds.reset(entry)
        rollout.skip_to(rounds.progress.round)
        text += f". Any further rounds start from release {entry.number}'s weights"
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
