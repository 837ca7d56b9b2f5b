"""What the tasks share whose model restores its window, and is scored by the error."""

from covey.job.data import Data
from covey.predictor import Predictor
from covey.profile import Profile
from covey.tasks.task import Array, Prediction, Task, distance_from_mean, short


class Reconstruction(Task):
    """Its first output is each window's mean squared error, in normalised units."""

    baseline_name = "each channel's mean"

    def loss(self, outputs: Array, targets: Array, profile: Profile) -> Array:
        return outputs.reshape(-1)

    def baseline(self, windows: Array, data: Data, profile: Profile) -> Array:
        return distance_from_mean(windows, profile)

    def predictions(self, model: Predictor, data: Data, outputs: Array) -> list[Prediction]:
        scores, threshold = outputs.reshape(-1).tolist(), model.threshold
        if threshold is None:
            return [{"score": short(score)} for score in scores]
        # A score that overflowed to NaN is an alarm too.
        return [{"score": short(s), "anomaly": not s <= threshold} for s in scores]
