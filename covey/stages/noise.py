"""Differential privacy (DP-FedAvg, arXiv:1710.06963): Gaussian noise on every sum that is used.

The noise is central, so the device's half is only to clip. Each device is chosen by its own secret
coin, which the accounting takes credit for. That credit needs a round to come out the same for the
others whether a device is chosen or not. A sum with a least size, as a masked one has, does not.
So then no credit is taken, and the devices take turns.
"""

import math
import os
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from covey.algorithms import algorithm_of, kind_of
from covey.algorithms.algorithm import MeanUpdate
from covey.errors import CoveyError
from covey.job import Job
from covey.job.traits import Conflict, Trait
from covey.plan import learning_rate
from covey.predictor import THRESHOLD
from covey.privacy.budget import PrivacyBudget, uniform
from covey.privacy.ledger import Calibration, Ledger
from covey.privacy.log_histogram import typical_size
from covey.privacy.profiling import ProfileSurvey
from covey.privacy.scores import votes_of
from covey.queries.kind import Sums
from covey.sampling import Member, by_name, draw
from covey.stages.stage import (
    Answered,
    GateVerdict,
    MergedRound,
    NoMoreRoundsError,
    ServerHalf,
    Stage,
)
from covey.tasks import task_of
from covey.wire.answers import DeviceScore
from covey.wire.instructions import Query

_COUNT_SHARE = 0.03  # Of a round's precision, for counting the updates that were clipped.
_ADAPTATION = 0.5
_FIRST_BOUND = 1.0
_BEARABLE_NOISE = 0.1  # In each weight, over the whole run.
_MOST_ROUNDS = 100_000


class NoiseServer(ServerHalf):
    """Chooses the devices, adds the noise, adapts the bound, and has the gate count noisy votes."""

    merges_empty_rounds = True  # A round that was tried again would show that it had been empty.

    @cached_property
    def _budget(self) -> PrivacyBudget:
        return PrivacyBudget(self._job, self._setup.records, self._setup.entropy)

    @property
    def _takes_turns(self) -> bool:
        return self.least_devices > 1

    def most_rounds(self) -> int | None:
        calibration = self._budget.read().calibration
        return calibration.rounds if calibration else None

    def choose(self, free: Sequence[Member], turn: int) -> list[str]:
        train = self._job.train
        if Trait.UPDATES not in algorithm_of(self._job).gives:
            return self._choose_for_sums(free)
        calibration = self._budget.read().calibration or self._begin(len(free))
        if not self._takes_turns:
            chance = min(
                self._expected(calibration) / len(self._setup.enrolled), calibration.sampling
            )
            coins = uniform(self._setup.entropy, len(free)) <= chance
            return [free[at].address for at in np.flatnonzero(coins).tolist()]
        order = draw(range(len(free)), len(free), train.seed, f"turns {turn}")
        rested = [free[at] for at in order if free[at].rounds_merged < calibration.turns]
        if len(rested) < self.least_devices:
            raise NoMoreRoundsError("the devices in reach have spent their budgets")
        first = sorted(rested, key=lambda each: each.rounds_merged)[: train.devices_per_round]
        return [each.address for each in by_name(first)]

    def _choose_for_sums(self, free: Sequence[Member]) -> list[str]:
        """Their round is one release, in parts, and every device is in it."""
        ledger, algorithm = self._budget.read(), algorithm_of(self._job)
        if ledger.calibration is None:
            assert isinstance(algorithm, Sums)
            revision = self._setup.revisions.current
            assert revision is not None
            size = algorithm.size(Query(0, "", 0), revision)
            calibration = self._budget.calibrate(1, 1.0)
            self._announce(self._budget.begin(calibration, 1.0, len(free), size))
        elif ledger.parts > 0.999:
            raise NoMoreRoundsError("the privacy budget is spent")
        elif 2 * len(free) < ledger.merged:  # The rest of the budget would buy only noise.
            raise CoveyError(f"{len(free)} of {math.ceil(ledger.merged / 2)} devices are ready")
        return [each.address for each in free]

    def sums(self, poll: Answered) -> Iterator[np.ndarray]:
        """For a query with a share of the budget: the noise's deviation, then the noisy total."""
        query = poll.exchange.subject
        if not (isinstance(query, Query) and query.share):
            return super().sums(poll)
        kind = kind_of(query)
        assert isinstance(kind, Sums)
        total = sum(
            super().sums(poll), np.zeros(kind.size(query, self._setup.revisions[query.revision]))
        )
        noisy, deviation = self._budget.spend_on_part(total[1:], query.share)
        return iter([np.r_[deviation, noisy]])

    def _begin(self, ready: int) -> Calibration:
        """Before round 1: fix the noise and the first bound, and say what they will cost."""
        job, train, enrolled = self._job, self._job.train, len(self._setup.enrolled)
        if self._takes_turns:
            turns, sampling = math.ceil(train.rounds * min(1, train.devices_per_round / ready)), 1.0
        else:
            turns, sampling = train.rounds, min(1.0, train.devices_per_round / enrolled)
        calibration = self._budget.calibrate(turns, sampling)
        merged = min(train.devices_per_round, enrolled)
        bound = job.privacy.clip or min(_FIRST_BOUND, self._ceiling(calibration, merged, 1))
        size = self._setup.revisions.codec.size
        self._announce(self._budget.begin(calibration, bound, merged, size))
        return calibration

    def _announce(self, ledger: Ledger) -> None:
        privacy = self._job.privacy
        self._setup.log.note(
            "noise",
            f"privacy.epsilon = {privacy.epsilon:g}: with {ledger.merged:,} devices a round, the "
            f"noise is {ledger.noise_to_signal:.2g} times as long as the longest mean update. With "
            f"about {ledger.devices_needed:,} devices in every round, it would be as long. A "
            "smaller model needs fewer.",
        )
        if len(self._setup.enrolled) * privacy.delta > 0.5:
            text = "privacy.delta is too large to mean much in a fleet of this size"
            self._setup.log.note("delta", text)

    def _expected(self, calibration: Calibration) -> float:
        """The denominator. It follows from who is enrolled, and never from who answers."""
        most = self._job.train.devices_per_round
        return max(1, min(most, len(self._setup.enrolled) * calibration.sampling))

    def _ceiling(self, calibration: Calibration, denominator: float, round: int) -> float:
        """Noise makes updates longer, and a bound that followed them would make more noise."""
        job = self._job
        gain = job.aggregate.rate / (1 - job.aggregate.momentum) * math.sqrt(calibration.rounds)
        rate = partial(learning_rate, job.optimiser, rounds=calibration.rounds)
        # The noise's variance follows the learning rate, whose mean is about half its peak.
        pace = math.sqrt(1.9 * rate(round) / rate(job.optimiser.warmup or 1))
        return _BEARABLE_NOISE * denominator / (calibration.multiplier * gain) * pace

    def merge(self, polls: Sequence[Answered], rounds_done: int) -> MergedRound:
        """The loss gets no noise: it is for the operator, and in no release."""
        (poll,), ledger = polls, self._budget.read()
        summed, members = self.add_up(poll), poll.contributors()
        assert ledger.calibration is not None
        denominator = self._expected(ledger.calibration)
        turns = 1 + (max(m.rounds_merged for m in members) if self._takes_turns else ledger.turns)
        # A device adds ±½ to the count. Scaled like this, that and its update have a length of 1.
        share = 0.0 if self._job.privacy.clip else _COUNT_SHARE
        for_update, for_count = math.sqrt(1 - share) / ledger.bound, 2 * math.sqrt(share)
        joint = np.r_[summed.change * for_update, (summed.clipped - len(members) / 2) * for_count]
        noisy = self._budget.spend_on_round(joint, turns) / denominator
        if share:  # Towards the median length, as in Andrew et al. (arXiv:1905.03871).
            excess = min(max(noisy[-1] / for_count, -0.5), 0.5)
            ceiling = self._ceiling(ledger.calibration, denominator, rounds_done + 2)
            bound = min(ledger.bound * math.exp(_ADAPTATION * excess), ceiling)
            self._budget.move_bound(max(1e-6, bound))
        return MergedRound(
            MeanUpdate((noisy[:-1] / for_update).astype(np.float32), summed.mean_loss)
        )

    def survey(self) -> ProfileSurvey:
        return ProfileSurvey(self._job, self._setup.records, self._setup.log, self._budget)

    def scorer_count(self, available: int) -> int:
        return available

    def verdict(self, scores: Sequence[DeviceScore], round: int) -> GateVerdict:
        """A noisy count of the devices that it suits. A threshold is the typical device's."""
        job, ledger = self._job, self._budget.read()
        left = ledger.calibration.gates - ledger.gates if ledger.calibration else 0
        if left <= (round < job.train.rounds):  # The last one waits for the last round.
            return GateVerdict("the privacy budget has nothing left for judging it")
        has_threshold, metadata = task_of(job).has_threshold, {}
        total = np.sum([votes_of(each.scores, job) for each in scores], 0)
        noisy, deviation = self._budget.spend_on_gate(total, math.sqrt(1 + has_threshold))
        if has_threshold:
            if not (threshold := typical_size(noisy[1:], deviation)):
                return GateVerdict(
                    "noise hides its threshold. It needs more devices, or a higher privacy.epsilon"
                )
            metadata[THRESHOLD] = f"{threshold:.6g}"
        if noisy[0] > 0 or job.release.rule == "always":
            return GateVerdict("", metadata)
        rival = "the live release" if scores[0].scores.rival else "the baseline"
        objection = f"it lost to {rival} by {-noisy[0]:.0f} votes, with noise of {deviation:.2g}"
        return GateVerdict(objection, metadata)

    def release_metadata(self) -> dict[str, str]:
        privacy = self._job.privacy
        assert privacy.epsilon is not None
        spent = min(privacy.epsilon, math.ceil(1e4 * self._budget.read().spent) / 1e4)
        stated = {"covey.epsilon": f"{spent:.10g}", "covey.delta": f"{privacy.delta:.10g}"}
        rehearsed = {"covey.rehearsal": "its noise came from a seed, so it is not private"}
        return stated if self._setup.entropy is os.urandom else stated | rehearsed


class Noise(Stage):
    """On with `privacy.epsilon`."""

    key, server = "privacy.epsilon", NoiseServer
    hides = Trait.EACH_ANSWER | Trait.EXACT_SUMS

    def is_on(self, job: Job) -> bool:
        return job.privacy.epsilon is not None

    def conflicts(self, job: Job) -> Iterator[Conflict]:
        train = job.train
        yield (
            not 0 < train.rounds <= _MOST_ROUNDS,
            "privacy.epsilon is shared out among the rounds, so they need an end",
            f"Set train.rounds, to {_MOST_ROUNDS:,} at most.",
        )
        yield (
            train.quorum < 1 or train.selection != "random",
            "privacy.epsilon is accounted for its own way of choosing devices, and of waiting "
            "for them",
            "Remove train.quorum and train.selection.",
        )
