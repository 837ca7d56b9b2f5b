"""A device's own normal, for a task that is calibrated on each device.

Machines of one kind differ by more than a fault changes any one of them. So each device shifts
and stretches its readings to the fleet's mean and spread, and the fleet learns only their shape.
"""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from covey.job import Job
from covey.plan.rescale import rescaled
from covey.predictor import THRESHOLD, Predictor, outputs_for
from covey.profile import Profile, Summary, is_constant
from covey.revision import Revision
from covey.sketch import sketch_of, threshold_for
from covey.tasks.task import Examples
from covey.wire.messages import Release
from edge_agent.jobs.work import ModelVersion

CALIBRATED = "covey.calibrated_from"
"""In a device's own model: the hash of the signed file behind it."""


@dataclass(frozen=True)
class DeviceUnits:
    """Maps a device's readings to the fleet's units."""

    centre: np.ndarray
    gain: np.ndarray
    level: np.ndarray

    @classmethod
    def of(cls, summary: Summary, profile: Profile) -> "DeviceUnits":
        mean, std, scale = np.array(summary.mean), np.array(summary.std), np.array(profile.scale)
        gain = scale / np.where(is_constant(mean, std), scale, std)
        return cls(*(np.array(each, np.float32) for each in (mean, gain, profile.mean)))

    def __call__(self, windows: np.ndarray) -> np.ndarray:
        return (windows - self.centre) * self.gain + self.level

    def calibrate(self, model: ModelVersion, release: Release, normal: Examples, job: Job) -> bytes:
        """The release as this device serves it: in its units, with a threshold from `normal`."""
        fleet = model.revision.profile
        scale = np.maximum(fleet.scale, fleet.scale / self.gain)
        own = Revision.of(
            rescaled(model.revision.plan, self.centre, self.gain, self.level),
            replace(fleet, mean=tuple(self.centre.tolist()), scale=tuple(scale.tolist())),
        )
        scores = outputs_for(
            Predictor(own.render(model.weights, 0, {})), normal.windows, normal.indices
        )
        level = threshold_for(sketch_of(scores), job.anomaly.false_alarm_rate, job.data.overlap)
        metadata = {**release.metadata, THRESHOLD: f"{level:.6g}", CALIBRATED: release.digest.hex()}
        return own.render(model.weights, release.number, metadata)
