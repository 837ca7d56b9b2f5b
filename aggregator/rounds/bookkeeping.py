"""What a round leaves in each device's record and in the journal, here and at a gateway."""

from collections.abc import Iterable, Sequence

from aggregator.context import Context
from aggregator.devices.poll import Poll
from aggregator.devices.roster import Device
from aggregator.monitoring.journal import Round, write_round
from aggregator.stored import Progress


def blame_the_late(context: Context, poll: Poll, turn: int) -> None:
    """`turn` is any count that rises with the rounds: fair selection goes by it."""
    for address in poll.waiting:
        device = context.roster.devices[address]
        device.fault = "it missed the round's deadline. Raise train.deadline, or train less."
        device.last_chance = turn
        context.roster.changed(device)


def note_answers(context: Context, poll: Poll, turn: int) -> None:
    for address in poll.answered:
        device = context.roster.devices[address]
        device.last_chance = turn
        context.roster.changed(device)


def discard(context: Context, devices: Iterable[Device]) -> None:
    for device in devices:
        device.discarded += 1
        context.roster.changed(device)
        context.notice(f"discarded an update from {device.name}", warning=True)


def count_round(
    context: Context,
    progress: Progress,
    round: int,
    loss: float | None,
    merged: Sequence[Device],
    asked: int,
) -> None:
    roster, cohort, before = context.roster, progress.cohort, progress.round
    progress.round, progress.loss, progress.failures = round, loss, 0
    for device in merged:
        device.merged += 1
        device.last_round = device.last_round if cohort else round
        roster.changed(device)
    if not cohort:
        entry = Round(round, context.now, loss, len(merged), asked, roster.spent, roster.dense)
        write_round(context.records, entry, before)
    context.notice(
        f"{cohort}, " * bool(cohort)
        + f"round {round}: merged {len(merged)} of {asked} updates"
        + ("" if loss is None else f", loss {loss:.4g}")
    )
