"""The privacy budget: how it is shared out, and the noise that spends it.

Noise is drawn only here, and each draw writes the ledger. That write is in the same commit as
whatever is made from the noise, so a crash loses both or neither.
"""

import math
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from covey.errors import CoveyError
from covey.job import Job
from covey.privacy import accounting
from covey.privacy.ledger import LEDGER, Calibration, Ledger, read_ledger
from covey.state.records import Records
from covey.tasks import task_of

Entropy = Callable[[int], bytes]
"""Gives so many bytes that nobody can foresee."""
_BATCH = 1 << 16
_MOST_BESIDE_ROUNDS = 0.75
_GATE_SHARE, _THRESHOLD_GATE_SHARE = 0.04, 0.12
_SPARE_GATES = 2  # A candidate whose canaries lost their links is judged again.


def uniform(entropy: Entropy, count: int) -> np.ndarray:
    """In (0, 1], from 53 bits each."""
    return ((np.frombuffer(entropy(8 * count), "<u8") >> 11) + 1) * 2.0**-53


def gaussian(entropy: Entropy, count: int) -> np.ndarray:
    """Box and Muller's, four to a number.

    A single draw reaches so few floats that its low bits can give it away (Holohan and Braghin,
    arXiv:2107.10138).
    """
    noise = np.empty(count)
    for start in range(0, count, _BATCH):
        part = noise[start : start + _BATCH]
        radii, turns = uniform(entropy, 8 * len(part)).reshape(2, 4, -1)
        part[:] = (np.sqrt(-2 * np.log(radii)) * np.cos(2 * np.pi * turns)).sum(0) / 2
    return noise


class PrivacyBudget:
    """The one writer of a job's ledger."""

    def __init__(self, job: Job, records: Records, entropy: Entropy) -> None:
        assert job.privacy.epsilon is not None
        self._job, self._records, self._entropy = job, records, entropy
        self._epsilon, self._delta = job.privacy.epsilon, job.privacy.delta

    @property
    def whole(self) -> float:
        """The precision of one release that spends all of it."""
        return accounting.whole_precision(self._epsilon, self._delta)

    def read(self) -> Ledger:
        return read_ledger(self._records)

    def calibrate(self, turns: int, sampling: float) -> Calibration:
        """The rounds get whatever the profile has left and the gate will not need."""
        job, ledger, has_threshold = self._job, self.read(), task_of(self._job).has_threshold
        gated = has_threshold or job.release.rule != "always"
        gates = gated * (math.ceil(job.train.rounds / job.release.every) + _SPARE_GATES)
        reserve = gated * (_THRESHOLD_GATE_SHARE if has_threshold else _GATE_SHARE) * self.whole
        self._check_room(ledger, reserve)
        others = ledger.precision + reserve
        multiplier = accounting.multiplier_for(others, turns, sampling, *self._left(ledger))
        rounds = job.train.rounds
        return Calibration(rounds, turns, sampling, multiplier, gates, reserve / max(gates, 1))

    def begin(self, calibration: Calibration, bound: float, merged: int, weights: int) -> Ledger:
        """Fix the calibration, for rounds that each merge so many devices' updates."""
        ledger, root = self.read(), weights**0.5
        ledger.calibration, ledger.bound, ledger.merged = calibration, bound, merged
        ledger.noise_to_signal = calibration.multiplier * root / merged
        left = self.whole - ledger.precision - calibration.gates * calibration.gate_precision
        ledger.devices_needed = math.ceil(math.sqrt(calibration.rounds / left) * root)
        self._write(ledger)
        return ledger

    def move_bound(self, bound: float) -> None:
        self._records.put(LEDGER, replace(self.read(), bound=bound))

    def spend_on_profile(
        self, total: np.ndarray, bound: float, share: float, slip: float = 0.0
    ) -> tuple[np.ndarray, float]:
        """The noisy total, and the noise's deviation."""
        ledger, precision = self.read(), share * self.whole
        ledger.slips += slip
        self._check_room(ledger, precision)
        return self._spend(ledger, total, bound, precision)

    def spend_on_gate(self, total: np.ndarray, bound: float) -> tuple[np.ndarray, float]:
        ledger = self.read()
        assert ledger.calibration is not None and ledger.gates < ledger.calibration.gates
        ledger.gates += 1
        return self._spend(ledger, total, bound, ledger.calibration.gate_precision)

    def spend_on_round(self, total: np.ndarray, turns: int) -> np.ndarray:
        """`total` sums answers of length 1 at most. `turns` is the most that a device has had."""
        ledger = self.read()
        assert ledger.calibration is not None
        if turns > ledger.calibration.turns:
            raise CoveyError("the privacy budget is spent")
        ledger.turns = max(ledger.turns, turns)
        self._write(ledger)
        return total + ledger.calibration.multiplier * gaussian(self._entropy, len(total))

    def spend_on_part(self, total: np.ndarray, share: float) -> tuple[np.ndarray, float]:
        """A share of the precision of the job's one round. Precisions add up."""
        ledger = self.read()
        assert ledger.calibration is not None
        if ledger.parts + share > 1 + 1e-9:
            raise CoveyError("the privacy budget is spent")
        ledger.turns, ledger.parts = 1, ledger.parts + share
        self._write(ledger)
        deviation = ledger.calibration.multiplier / math.sqrt(share)
        return total + deviation * gaussian(self._entropy, len(total)), deviation

    def _spend(
        self, ledger: Ledger, total: np.ndarray, bound: float, precision: float
    ) -> tuple[np.ndarray, float]:
        ledger.precision += precision
        self._write(ledger)
        deviation = bound / math.sqrt(precision)
        return total + deviation * gaussian(self._entropy, len(total)), deviation

    def _left(self, ledger: Ledger) -> tuple[float, float]:
        """Delta and epsilon, less the chance of naming a class that one device alone has."""
        return self._delta - ledger.slips, self._epsilon + math.log1p(-ledger.slips)

    def _check_room(self, ledger: Ledger, precision: float) -> None:
        room = _MOST_BESIDE_ROUNDS * self.whole
        if ledger.precision + precision > room or ledger.slips > self._delta / 2:
            raise CoveyError(
                "the privacy budget went on finding classes and normalisation again after each "
                "edit",
                "Raise privacy.epsilon.",
            )

    def _write(self, ledger: Ledger) -> None:
        calibration = ledger.calibration or Calibration(0, 0, 1.0, 1.0, 0, 0.0)
        rounds = ledger.turns, calibration.multiplier, calibration.sampling
        spent = accounting.epsilon_of(ledger.precision, *rounds, *self._left(ledger))
        ledger.spent = spent - math.log1p(-ledger.slips)
        self._records.put(LEDGER, ledger)
        self._records.make_final()
