"""A model's outputs as named values, one record for each window."""

import numpy as np

from covey.job import Job
from covey.predictor import Predictor

Prediction = dict[str, str | float | bool]


def _short(value: float) -> float:
    return float(f"{value:.7g}")  # All the digits that float32 has.


def describe(model: Predictor, job: Job, windows: np.ndarray) -> list[Prediction]:
    outputs = model(windows)
    match job.model.task:
        case "classify":
            classes = model.classes
            return [
                {"prediction": classes[row.argmax()], "probability": _short(row.max())}
                for row in outputs
            ]
        case "cluster":
            classes, distances = model.classes, np.sqrt(np.abs(outputs.max(1)))
            return [
                {"prediction": classes[nearest], "distance": _short(distance)}
                for nearest, distance in zip(outputs.argmax(1), distances, strict=True)
            ]
        case "anomaly" | "pretrain":
            scores, threshold = outputs.reshape(-1).tolist(), model.threshold
            if threshold is None:
                return [{"score": _short(score)} for score in scores]
            # A score that overflowed to NaN is an alarm too.
            return [{"score": _short(s), "anomaly": not s <= threshold} for s in scores]
    every_channel = job.model.task == "forecast" and not job.data.target
    names = [f"prediction.{c}" for c in job.data.channels] if every_channel else ["prediction"]
    return [dict(zip(names, map(_short, row), strict=True)) for row in outputs]
