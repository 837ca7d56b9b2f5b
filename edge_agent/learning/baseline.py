"""A device's own normal, for an anomaly job whose scope is "device".

Machines of one kind differ by more than a fault changes any one of them. So each device shifts
and stretches its readings to the fleet's mean and spread, and the fleet learns only their shape.
"""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from covey.codec import Vector
from covey.data import Windows
from covey.job import Job
from covey.plan.rescale import rescaled
from covey.predictor import THRESHOLD, Predictor, metadata_of, outputs_for
from covey.profile import Profile, Summary, is_constant
from covey.sketch import overlap_of, sketch_of, threshold_for
from covey.wire.messages import Release
from covey.wire.setup import Kit

_ORIGIN = "covey.calibrated_from"  # The hash of the signed file behind a device's own model.


def has_own_baseline(job: Job) -> bool:
    return job.model.task == "anomaly" and job.anomaly.scope == "device"


@dataclass(frozen=True)
class Baseline:
    centre: np.ndarray
    gain: np.ndarray
    level: np.ndarray

    @classmethod
    def of(cls, summary: Summary, profile: Profile) -> "Baseline":
        mean, std, scale = np.array(summary.mean), np.array(summary.std), np.array(profile.scale)
        gain = scale / np.where(is_constant(mean, std), scale, std)
        return cls(*(np.array(each, np.float32) for each in (mean, gain, profile.mean)))

    def __call__(self, windows: np.ndarray) -> np.ndarray:
        return (windows - self.centre) * self.gain + self.level

    def calibrate(
        self,
        kit: Kit,
        weights: Vector,
        release: Release,
        normal: tuple[Windows, np.ndarray],
        job: Job,
    ) -> bytes:
        """The release as this device serves it: in its units, with a threshold from `normal`."""
        fleet = kit.profile
        scale = np.maximum(fleet.scale, fleet.scale / self.gain)
        own = Kit(
            rescaled(kit.plan, self.centre, self.gain, self.level),
            replace(fleet, mean=tuple(self.centre.tolist()), scale=tuple(scale.tolist())),
        )
        scores = outputs_for(Predictor(own.render(weights, 0, {})), *normal)
        level = threshold_for(sketch_of(scores), job.anomaly.false_alarm_rate, overlap_of(job.data))
        metadata = {**release.metadata, THRESHOLD: f"{level:.6g}", _ORIGIN: release.digest.hex()}
        return own.render(weights, release.number, metadata)


def is_calibrated(model: bytes | None, release: Release) -> bool:
    return metadata_of(model).get(_ORIGIN) == release.digest.hex()
