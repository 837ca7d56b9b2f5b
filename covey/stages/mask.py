"""Secure aggregation: devices mask their answers, so that the aggregator learns only their sum.

A masked sum takes four steps, which `covey.privacy.protocol` describes: advertise keys, share
secrets, send the masked answer, and unmask. `masked_sum` has the aggregator's side of those.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from covey.algorithms import kind_of
from covey.algorithms.algorithm import Change, MeanUpdate
from covey.codec import LARGEST_CHANGE
from covey.errors import CoveyError, GarbageError
from covey.faults import Code, Fault
from covey.job import Job
from covey.job.traits import Conflict, Trait
from covey.privacy import protocol, surveys
from covey.privacy.graph import graph_for
from covey.privacy.masks import MaskedVector
from covey.privacy.projection import Projection, UpdateSum
from covey.privacy.protocol import Party
from covey.privacy.scores import fault_in_scores, from_numbers, to_numbers
from covey.profile import Summary
from covey.stages.masked_sum import USUAL_LENGTH, MaskedSum, shape_of
from covey.stages.stage import (
    Answered,
    DeviceHalf,
    EncodedUpdate,
    Exchange,
    MergedRound,
    ServerHalf,
    Stage,
    StageSetup,
)
from covey.wire.answers import Answer, DeviceScore, FaultCode, Keys, Live, Scores, Shares
from covey.wire.fields import MAX_DEGREE
from covey.wire.instructions import (
    Advertise,
    DataInstruction,
    Instruction,
    MaskingStep,
    Query,
    Score,
    Share,
    Train,
)
from covey.wire.messages import Report

_MOST_OPEN = 8  # A round, a gate and a few questions. Older ones were abandoned.
_WILDEST_LOG = 1000


def unmet_by(job: Job, least: int) -> Fault | None:
    met = not least or (job.privacy.secure_aggregation and job.privacy.min_group >= least)
    return None if met else Fault(Code.REQUIRES_MASKS, count=least)


class MaskDevice(DeviceHalf):
    """The device's secrets change in the same commit as its answer."""

    def withholds(self, job: Job | None) -> bool:
        """Whether the device says nothing of its data in the clear: its job or its owner asks."""
        return bool(self._least_group or (job and job.privacy.secure_aggregation))

    def unmet(self, job: Job | None) -> Fault | None:
        """Why the owner's requirement keeps the device out of this job, if it does."""
        return unmet_by(job, self._least_group) if job else None

    def objection(self, instruction: Instruction, job: Job) -> Fault | None:
        unmasked = isinstance(instruction, DataInstruction) and instruction.mask is None
        exposed = unmasked and self.withholds(job)
        return self.unmet(job) or (Fault(Code.ONLY_MASKED) if exposed else None)

    def redact(self, report: Report, job: Job | None, *, blames_data: bool) -> Report:
        """Even a code, a name or a count says something of the device's own data."""
        if not self.withholds(job):
            return report
        live = report.live  # Its events are there only if the device's owner shares them.
        return replace(
            report,
            windows=report.windows and (min(report.windows[0], 1), min(report.windows[1], 1)),
            reason=FaultCode(Code.WITHHELD) if blames_data else report.reason,
            summary=None,
            unknown=None,
            live=live and Live(live.predicted_ago, fallen=live.fallen, events=live.events),
            drift=report.drift and FaultCode(Code.DRIFTED),
            notices=tuple(
                each if each.code == Code.LACKS_SENSOR else FaultCode(each.code)
                for each in report.notices
            ),
        )

    def redact_failure(self, fault: Fault, job: Job) -> Fault:
        """For work on the device's data."""
        return Fault(Code.WITHHELD, detail=str(fault)) if self.withholds(job) else fault

    def answers_at_once(self, instruction: Instruction) -> bool:
        """A step of the protocol, or a question of the profile's survey, takes no worker."""
        survey = isinstance(instruction, Query) and instruction.kind in surveys.SURVEYS
        return survey or isinstance(instruction, MaskingStep)

    def answer_at_once(
        self, instruction: Instruction, summary: Summary | None, job: Job
    ) -> Answer | bytes:
        if isinstance(instruction, MaskingStep):
            return self._step(instruction, job)
        if not (isinstance(instruction, Query) and instruction.mask and summary):
            raise CoveyError("it has no summary to give")
        return self._mask_numbers(instruction, surveys.answer(instruction, summary, job), job)

    def encode(self, round: Train, change: Change, job: Job) -> EncodedUpdate:
        """The projection both compresses and clips, since the usual payloads do not add up."""
        if round.mask is None:
            return super().encode(round, change, job)
        projection = Projection(round, self._revisions.codec)
        tallies, sent, residual = projection.encode(change.delta, change.examples, change.loss)
        return EncodedUpdate(self._mask(round, tallies, job), residual, 0, 0.0, sent=sent)

    def encode_scores(self, instruction: Score, scores: Scores, job: Job) -> Answer | bytes:
        if instruction.mask is None:
            return scores
        profile = self._revisions[instruction.revision].profile
        return self._mask_numbers(instruction, to_numbers(scores, job, profile), job)

    def encode_findings(self, query: Query, payload: bytes, job: Job) -> bytes:
        if query.mask is None:
            return payload
        try:
            numbers = kind_of(query).read(payload, query, self._revisions[query.revision])
        except GarbageError as error:
            raise CoveyError(str(error), "Check its logs.") from None
        return self._mask_numbers(query, numbers, job)

    def _step(self, step: MaskingStep, job: Job) -> Keys | Shares:
        if isinstance(step, Advertise):
            party, keys = protocol.advertise(self._signer, self._fleet, step.id)
            self._keep(step.id, party)
            return keys
        party = self._party(step.sum)
        if isinstance(step, Share):
            pieces = protocol.share(party, step, self._signer, self._fleet)
            self._keep(step.sum, party)
        else:
            _check_group(step.group, job)
            pieces = protocol.reveal(party, step.arrived)
            self._keep(step.sum, None)
        return Shares(step.id, pieces)

    def _mask_numbers(self, instruction: Score | Query, numbers: np.ndarray, job: Job) -> bytes:
        assert instruction.mask is not None
        group = instruction.mask.group
        shape = shape_of(instruction, group, job, self._revisions)
        return self._mask(instruction, MaskedVector.of(shape, group, numbers, np.zeros(0)), job)

    def _mask(self, instruction: DataInstruction, tallies: MaskedVector, job: Job) -> bytes:
        assert instruction.mask is not None
        _check_group(instruction.mask.group, job)
        party = self._party(instruction.mask.sum)
        payload = protocol.mask(party, tallies, instruction.mask.boxes)
        self._keep(instruction.mask.sum, party)
        return payload

    def _parties(self) -> dict[int, Party]:
        return dict(self._records.get("masking", list[tuple[int, Party]]) or [])

    def _party(self, number: int) -> Party:
        if (party := self._parties().get(number)) is None:
            raise CoveyError("it left a masked sum: it has no secrets for it")
        return party

    def _keep(self, number: int, party: Party | None) -> None:
        others = [each for each in self._parties().items() if each[0] != number]
        kept = others[1 - _MOST_OPEN :]
        self._records.put("masking", kept + ([(number, party)] if party else []))
        if party is None or len(kept) < len(others):
            self._records.make_final()


def _check_group(size: int, job: Job) -> None:
    if size < (least := job.privacy.min_group):
        raise CoveyError(f"it left a masked sum: {size} devices are fewer than {least}")


class MaskServer(ServerHalf):
    """Puts every question as a masked sum, and reads only its total."""

    gets_summaries = False

    def __init__(self, job: Job, setup: StageSetup) -> None:
        super().__init__(job, setup)
        self.least_devices = job.privacy.min_group

    def can_ask(self, count: int) -> bool:
        privacy = self._job.privacy
        return graph_for(count, privacy.corrupt, privacy.dropouts) is not None

    def open(self, name: str, subject: DataInstruction) -> Exchange:
        return MaskedSum.begin(name, subject, self._job, self._setup)

    def resume(self, name: str, instruction: Instruction) -> Exchange:
        return MaskedSum(name, instruction, self._job, self._setup)

    def add_up(self, poll: Answered) -> UpdateSum:
        round, total = poll.exchange.subject, _total(poll)
        assert isinstance(round, Train) and total is not None
        return Projection(round, self._setup.revisions.codec).decode(total)

    def merge(self, polls: Sequence[Answered], rounds_done: int) -> MergedRound:
        (poll,) = polls
        round, summed, count = poll.exchange.subject, self.add_up(poll), len(poll.contributors())
        assert isinstance(round, Train)
        if abs(summed.log_length) > _WILDEST_LOG * count:  # Or it would spoil the next too.
            raise CoveyError("the masked updates do not add up, so some device is faulty")
        usual = math.exp(min(max(summed.log_length / count, -40), 40))
        # Even if the round is refused below: its retry needs a scale that fits its updates.
        self._setup.records.put(USUAL_LENGTH, usual / round.rate)
        trained = self._setup.revisions.codec.owed(summed.change.copy())
        if summed.mean_loss is None or np.abs(trained).max() > LARGEST_CHANGE * summed.weight:
            raise CoveyError("the masked updates' sum is far too large", "Lower optimiser.rate.")
        mean = (summed.change / summed.weight).astype(np.float32)
        return MergedRound(MeanUpdate(mean, summed.mean_loss))

    def sums(self, poll: Answered) -> Iterator[np.ndarray]:
        return iter([total.numbers] if (total := _total(poll)) else [])

    def scores(self, poll: Answered) -> list[DeviceScore]:
        """There is one, the sum, and so no cohort is judged by itself."""
        instruction, total = poll.exchange.subject, _total(poll)
        assert isinstance(instruction, Score)
        if total is None:
            return []
        profile = self._setup.revisions[instruction.revision].profile
        scores = from_numbers(total.numbers, instruction, self._job, profile)
        counts = total.numbers[: len(total.numbers) - len(scores.votes)]
        too_many = np.abs(scores.votes).max(initial=0) > len(poll.contributors()) + 1e-3
        if counts.min() < 0 or too_many or fault_in_scores(scores, instruction, profile):
            fault = "the masked scores do not add up, so some device is faulty"
            if Trait.EXACT_SUMS not in self.hides:
                raise CoveyError(fault)
            # The votes still count: to ask again would tell a forger something of the exact sum.
            self._setup.log.notice(fault, warning=True)
            scores = replace(scores, windows=())
        return [DeviceScore({}, scores)]


def _total(poll: Answered) -> MaskedVector | None:
    assert isinstance(poll.exchange, MaskedSum)
    return poll.exchange.total


class SecureAggregation(Stage):
    """The mask stage."""

    key, server = "privacy.secure_aggregation", MaskServer
    hides = Trait.EACH_ANSWER

    def is_on(self, job: Job) -> bool:
        return job.privacy.secure_aggregation

    def conflicts(self, job: Job) -> Iterator[Conflict]:
        privacy, train = job.privacy, job.train
        yield (
            math.ceil(train.devices_per_round * train.quorum - 1e-9) < privacy.min_group,
            f"a masked round needs {privacy.min_group} updates (privacy.min_group), and gets fewer",
            "Raise train.devices_per_round or train.quorum.",
        )
        yield (
            privacy.classes and job.model.class_weights == "balanced",
            'model.class_weights = "balanced" needs class counts, and with privacy.classes no '
            "device is asked for them",
            "Remove one of the two.",
        )
        yield (
            train.quorum < 1 - privacy.dropouts - 1e-9,
            "train.quorum leaves out more devices than a masked sum is built to lose",
            "Raise it, or privacy.dropouts.",
        )
        yield (
            graph_for(train.devices_per_round, privacy.corrupt, privacy.dropouts) is None,
            f"privacy.corrupt and privacy.dropouts would give a device over {MAX_DEGREE} "
            "neighbours",
            f"Lower one of them, or set train.devices_per_round to {MAX_DEGREE} or less.",
        )
