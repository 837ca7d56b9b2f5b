"""Carries out an operator's request, and says what was done."""

from aggregator.context import Context
from aggregator.releases.catalogue import Entry
from aggregator.releases.rollout import Rollout
from aggregator.rounds.training import Training
from aggregator.steering.controls import Approve, Pause, Pin, Resume, Rollback, Unpin
from covey.errors import InputError


def steer(control: Rollback | Pin | Unpin | Approve, rollout: Rollout, training: Training) -> str:
    match control:
        case Rollback(to=None) if not rollout.live and rollout.current and rollout.current.release:
            rollout.go_live(None, "an operator rolled it back")
            return "the first release is withdrawn, and none is live"
        case Rollback():
            entry = _rollback_target(control, rollout)
            rollout.go_live(entry, "an operator rolled it back")
            if not control.reset_training:
                return f"release {entry.number} is live"
            training.reset(entry.weights)
            rollout.pipeline.last_round, rollout.pipeline.due_again = training.progress.round, False
            return f"release {entry.number} is live, and any further rounds start from its weights"
        case Pin():
            entry = (
                _live(rollout)
                if control.release is None
                else rollout.catalogue.numbered(control.release)
            )
            if (current := rollout.current) and current is not entry and not current.cohort:
                rollout.reopen()
            if control.release is None:  # The cohorts keep their models too.
                rollout.withdraw(f"an operator pinned release {entry.number}")
            else:
                rollout.go_live(entry, f"an operator pinned release {entry.number}")
            rollout.pipeline.pinned = True
            return f"release {entry.number} is live, and stays so until `covey unpin`"
        case Unpin():
            rollout.pipeline.pinned = False
            live, newest = rollout.live, rollout.pipeline.numbers
            if live and rollout.pipeline.overruled and live.number < newest:
                return (
                    f"new releases may ship again. Release {live.number} stays live until then; "
                    "`covey rollback N` makes any other live"
                )
            return "new releases may ship again"
        case Approve():
            return f"release {rollout.approve().number} is rolling out"


def pause(control: Pause | Resume, context: Context, training: Training) -> str:
    context.facts.paused = isinstance(control, Pause)
    training.look_soon()
    if context.facts.paused:
        return "training is paused: no new round opens until `covey resume`"
    if training.finished:
        return "training is not paused, but every round is done. Raise train.rounds for more"
    return "training goes on"


def _live(rollout: Rollout) -> Entry:
    if rollout.live is None:
        raise InputError("no release is live yet", "`covey releases` shows each candidate.")
    return rollout.live


def _rollback_target(control: Rollback, rollout: Rollout) -> Entry:
    if control.to is not None:
        return rollout.catalogue.numbered(control.to)
    live = _live(rollout)
    if (rollout.current and rollout.current.release) or rollout.pipeline.cohorts:
        return live  # The newest release is still on its way out, or is a cohort's: undo that.
    entries = [each for each in rollout.catalogue.entries.values() if not each.cohort]
    earlier = [each for each in entries if each.state == "superseded" and each.serial < live.serial]
    if not earlier:
        raise InputError(
            f"release {live.number} has no earlier release to go back to",
            "`covey releases` lists those that are kept; name one: `covey rollback N`.",
        )
    return earlier[-1]
