"""From a round's answers to the next broadcast copy: by merging updates, or by solving sums."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from aggregator.context import Context
from aggregator.devices.poll import Poll
from aggregator.devices.roster import Device
from aggregator.privacy.masked_poll import MaskedPoll
from aggregator.privacy.merging import private_mean
from aggregator.rounds import broadcast, pacing
from aggregator.rounds.consensus import Agreement
from aggregator.rounds.merge import Merged, merge
from covey.codec import apply_steps, to_bytes
from covey.errors import CoveyError
from covey.queries import KINDS, SOLVERS, Sums
from covey.wire.answers import Findings, Update
from covey.wire.tasks import Query, Train


@dataclass(frozen=True, slots=True)
class Step:
    head: bytes
    loss: float | None
    devices: list[Device]


def ask_for_sums(context: Context, kind: str, weights: bytes, *numbers: float) -> Query:
    sums, query = KINDS[kind], Query(context.new_task(), kind, 0, weights, numbers)
    assert isinstance(sums, Sums) and context.kit is not None
    return replace(query, answer_bytes=sums.room(query, context.job, context.kit))


def findings(context: Context, poll: Poll) -> Iterator[tuple[Device, np.ndarray]]:
    assert isinstance(poll.task, Query) and context.kit is not None
    kind = KINDS[poll.task.kind]
    for device, answer in poll.answers():
        assert isinstance(answer, Findings) and isinstance(answer.payload, bytes)
        yield device, kind.read(answer.payload, poll.task, context.job, context.kit)


def sums_of(context: Context, poll: Poll) -> Iterator[np.ndarray]:
    """Each device's, or under masks, their total."""
    if isinstance(poll, MaskedPoll):
        return iter([poll.total.numbers] if poll.total else [])
    return (each for _, each in findings(context, poll))


def query_for(context: Context, head: bytes) -> Query | None:
    """A round's task, if the job's model is solved for and not trained."""
    job = context.job
    kind = next((each for each in (job.train.method, job.model.task) if each in SOLVERS), None)
    return ask_for_sums(context, kind, head, float(job.model.normalise)) if kind else None


def take(
    context: Context, polls: list[Poll], head: bytes, rounds_done: int, size: int, prefix: str
) -> Step:
    """Raises `CoveyError`, with the weights as they were, if the answers lead nowhere."""
    if isinstance(polls[0].subject, Query):
        return _solve(context, polls[0], head)
    if context.job.privacy.on:
        mean, loss = private_mean(context, polls[0])
        return Step(
            broadcast.move(context, head, mean, size, prefix), loss, polls[0].contributors()
        )
    merged, devices = merge_polls(context, polls, rounds_done)
    return Step(broadcast.move(context, head, merged.mean, size, prefix), merged.loss, devices)


def merge_polls(
    context: Context, polls: list[Poll], rounds_done: int
) -> tuple[Merged, list[Device]]:
    late = [
        (device, rounds_done + 1 - poll.task.round)
        for poll in polls
        if isinstance(poll.task, Train)
        for device, _ in poll.answers()
    ]
    remembers = context.job.aggregate.rule == "consensus"
    agreements = [Agreement(*device.agreement) for device, _ in late if remembers]
    merged = merge(
        lambda: (each for poll in polls for _, each in poll.answers() if isinstance(each, Update)),
        context.codec,
        context.job.aggregate,
        [pacing.freshness(rounds) for _, rounds in late],
        seed=rounds_done,
        heads=[device.heads for device, _ in late],
        agreements=agreements,
    )
    for (device, _), agreement in zip(late, agreements, strict=False):
        device.agreement = agreement.own, agreement.usual
        if agreement.distrusted:
            device.rejected += 1
            device.fault = (
                "its updates go against the fleet's, so the rule leaves them out. Check its "
                "labels and its sensors."
            )
    for (device, _), capped in zip(late, merged.capped, strict=True):
        if capped:
            device.capped += 1
            device.fault = (
                "its update or its example count was over ten times the usual, and was "
                "capped. Check its logs."
            )
    return merged, [device for device, _ in late]


def _solve(context: Context, poll: Poll, head: bytes) -> Step:
    assert isinstance(poll.subject, Query) and context.kit is not None
    before, sums = context.history.weights(head), sums_of(context, poll)
    with np.errstate(all="ignore"):
        solved = SOLVERS[poll.subject.kind](sums, context.job, context.kit, before)
        change = solved.weights - before
    if not np.isfinite(change).all():
        raise CoveyError("the devices' sums have no finite solution", "Look for absurd readings.")
    if solved.remark:
        context.notice(solved.remark)
    step = to_bytes(change)
    head = context.history.extend(head, step, apply_steps(context.codec, before, [step]))
    return Step(head, solved.loss, poll.contributors())
