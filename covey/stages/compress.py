"""Compression with error feedback: what an update's bytes leave out is added to the next one."""

import itertools
from collections.abc import Sequence

import numpy as np

from covey.algorithms.algorithm import Change, MeanUpdate
from covey.job import Job
from covey.job.traits import Trait
from covey.sampling import Member
from covey.stages.allowance import Outlook, allowance, out_of_reach, private_allowance
from covey.stages.merge import RunningSum, merge
from covey.stages.rules import Agreement
from covey.stages.stage import (
    Answered,
    DeviceHalf,
    Doubt,
    EncodedUpdate,
    MergedRound,
    ServerHalf,
    Stage,
)
from covey.wire.answers import SiteUpdate, Update
from covey.wire.cost import Allowance
from covey.wire.instructions import Train


class CompressDevice(DeviceHalf):
    """Codes a change in the bytes that the round allows."""

    def encode(self, round: Train, change: Change, job: Job) -> EncodedUpdate:
        payload, residual = self._revisions.codec.encode_with_feedback(
            change.delta.astype(np.float32, copy=False),
            None,
            round.update_bytes,
            job.compression.values,
        )
        return EncodedUpdate(payload, residual, change.examples, change.loss)


class ExactDevice(DeviceHalf):
    """An intake worker's link is not metered, so it sends its mean whole."""

    def encode(self, round: Train, change: Change, job: Job) -> EncodedUpdate:
        payload, nothing = (
            change.delta.astype("<f8").tobytes(),
            np.zeros(len(change.delta), np.float32),
        )
        return EncodedUpdate(payload, nothing, change.examples, change.loss)


class CompressServer(ServerHalf):
    """Sizes each round's payloads, and merges the updates by the job's rule."""

    _running: tuple[int, RunningSum] | None = None
    """Of the round of that id. After a restart, or if rounds overlap, it lacks some updates."""

    def take_update(self, round: Train, member: Member, update: Update) -> str:
        if isinstance(update, SiteUpdate):  # Only its part that is new will be merged.
            return RunningSum(self._setup.revisions.codec).take(member.address, update)
        if self._running is None or self._running[0] != round.id:
            self._running = round.id, RunningSum(self._setup.revisions.codec)
        return self._running[1].take(member.address, update)

    def allowance(self, outlook: Outlook, first: Allowance | None) -> Allowance:
        job = self._job
        if Trait.EACH_ANSWER in self.hides:
            sizes, warning = private_allowance(
                job, outlook.rounds_done, self._setup.revisions, len(self._setup.enrolled)
            )
            self._setup.log.note("ratio", warning)
            return sizes
        if first is None:
            self._setup.log.note("ratio", out_of_reach(job, outlook))
        return allowance(job, outlook, first)

    def merge(self, polls: Sequence[Answered], rounds_done: int) -> MergedRound:
        settings, members, ages = self._job.aggregate, list[Member](), list[float]()
        for poll in polls:
            round, contributors = poll.exchange.subject, poll.contributors()
            assert isinstance(round, Train)
            members += contributors
            ages += [freshness(rounds_done + 1 - round.round)] * len(contributors)
        (id, running), self._running = self._running or (0, None), None
        whole = id == polls[0].exchange.subject.id and len(polls) == 1 and set(ages) == {1}
        if not (running and whole and running.is_of([each.address for each in members])):
            running = None
        remembers = settings.rule == "consensus"
        agreements = [Agreement(*each.agreement) for each in members if remembers]
        merged = merge(
            lambda: (
                each for poll in polls for _, each in poll.answers() if isinstance(each, Update)
            ),
            self._setup.revisions.codec,
            settings,
            ages,
            seed=rounds_done,
            device_counts=[each.device_count for each in members],
            agreements=agreements,
            running=running,
        )
        doubts = [
            Doubt(member.address, capped, outsized, agreement)
            for member, capped, outsized, agreement in itertools.zip_longest(
                members, merged.capped, merged.outsized, agreements
            )
            if capped or agreement
        ]
        return MergedRound(MeanUpdate(merged.mean, merged.loss, merged.examples), doubts)


class Compress(Stage):
    """Always on: at `compression.ratio = 1` it is lossless."""

    key, server = "compression.ratio", CompressServer

    def is_on(self, job: Job) -> bool:
        return True


def freshness(rounds_late: int) -> float:
    """What is left of an update that was trained on older weights, as in FedBuff."""
    return (1 + rounds_late) ** -0.5
