"""Turns live windows into predictions, and judges the sensors by them. It does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from covey.data import WindowBatch
from covey.evaluation import describe, job_of
from covey.faults import Fault
from covey.job import Job
from covey.job.data import Data
from covey.predictor import PERSONAL, Predictor
from covey.profile import Profile
from covey.sensors import SensorWatch
from edge_agent.serving.drift import DriftWatch, Usual


@dataclass(frozen=True)
class ServedModel:
    """A release, loaded, with the settings and the profile that are in its file."""

    predictor: Predictor
    job: Job
    profile: Profile
    release: str

    @classmethod
    def load(cls, content: bytes, name: str = "the release") -> "ServedModel":
        predictor = Predictor(content, name)
        release = predictor.metadata.get("covey.release", "0")
        return cls(predictor, job_of(predictor), predictor.profile, release)


@dataclass(frozen=True)
class Health:
    """What serving has to report. Each field is empty if all is well."""

    broken: Fault | None = None
    drift: Fault | None = None
    """Never while a sensor is broken, as its readings can't show drift."""
    stopped: Fault | None = None
    """Why no prediction is made or delivered, although there is a model."""
    notices: tuple[Fault, ...] = ()


class Scorer:
    """Watches live windows for broken sensors and drift, across releases that read data alike."""

    def __init__(self, data: Data) -> None:
        self.data = data
        self._sensors, self._drift = SensorWatch(self.data), DriftWatch(self.data)

    def watch(self, model: ServedModel, batch: WindowBatch) -> Fault | None:
        """What is wrong with the sensors, as of the batch's end."""
        self._sensors.add(batch.windows)
        self._drift.add(batch.windows)
        return self._sensors.fault(model.profile)

    def health(self, model: ServedModel, absent: Sequence[str], usual: Usual | None) -> Health:
        if broken := self._sensors.fault(model.profile, absent):
            self._drift.forget()
            return Health(broken=broken)
        return Health(drift=self._drift.verdict(usual))


def predictions(
    job: str, model: ServedModel, batch: WindowBatch, fault: Fault | None
) -> list[bytes]:
    """One JSON object for each window."""
    common: dict[str, object] = {"job": job, "release": int(model.release)}
    common |= {"sensor_fault": str(fault)} if fault else {}
    common |= {"personal": True} if PERSONAL in model.predictor.metadata else {}
    described = describe(model.predictor, model.job, batch.windows)
    return [
        msgspec.json.encode({"time": place["time"], **place, **fields, **common})
        for place, fields in zip(batch.places(), described, strict=True)
    ]
