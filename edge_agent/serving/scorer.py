"""Turns live windows into predictions, and judges the sensors by them. It does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from covey.data import WindowBatch
from covey.evaluation import describe, job_of
from covey.job import Job
from covey.job.data import Data
from covey.predictor import PERSONAL, Predictor
from covey.profile import Profile
from covey.sensors import SensorWatch
from edge_agent.serving.drift import DriftWatch, Usual


@dataclass(frozen=True)
class Model:
    """A release, with all that serving needs to know. The file alone says it all."""

    predictor: Predictor
    job: Job
    profile: Profile
    release: str

    @classmethod
    def load(cls, content: bytes, name: str = "the release") -> "Model":
        predictor = Predictor(content, name)
        release = predictor.metadata.get("covey.release", "0")
        return cls(predictor, job_of(predictor), predictor.profile, release)


@dataclass(frozen=True)
class Health:
    broken: str = ""
    drift: str = ""
    """Empty while a sensor is broken, whose readings say nothing of the world."""


class Scorer:
    """One for as long as releases read the same data: what it has seen outlives each release."""

    def __init__(self, data: Data) -> None:
        self.data = data
        self._sensors, self._drift = SensorWatch(self.data), DriftWatch(self.data)

    def watch(self, model: Model, batch: WindowBatch) -> str:
        """What is wrong with the sensors, as of the batch's end."""
        self._sensors.add(batch.windows)
        self._drift.add(batch.windows)
        return self._sensors.fault(model.profile)

    def health(self, model: Model, absent: Sequence[str], usual: Usual | None) -> Health:
        if broken := self._sensors.fault(model.profile, absent):
            self._drift.forget()
            return Health(broken=broken)
        return Health(drift=self._drift.verdict(usual))


def predictions(model: Model, batch: WindowBatch, fault: str) -> list[bytes]:
    """One JSON object for each window."""
    source = batch.source.encode(errors="replace").decode()
    common = {"release": int(model.release), **({"sensor_fault": fault} if fault else {})}
    common |= {"personal": True} if PERSONAL in model.predictor.metadata else {}
    described = describe(model.predictor, model.job, batch.windows)
    return [
        msgspec.json.encode({"time": time, "source": source, "row": row, **fields, **common})
        for time, row, fields in zip(batch.times, batch.rows.tolist(), described, strict=True)
    ]
