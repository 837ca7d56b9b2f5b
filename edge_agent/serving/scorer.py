"""Turns live windows into predictions, and judges the sensors by them. It does no I/O."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from covey.data import WindowBatch
from covey.evaluation import describe, job_of
from covey.faults import Fault
from covey.job import Job
from covey.job.data import Data
from covey.live_score import Predicted
from covey.predictor import PERSONAL, Predictor
from covey.profile import Profile
from covey.sensors import SensorWatch
from covey.tasks.task import Prediction
from covey.wire.answers import MOST_NAMES
from edge_agent.serving.drift import DriftWatch, Usual

_RECENT = 100
_VALUES_AT_ONCE = 1 << 14  # So that a backlog takes the model no more memory than training does.
_VERDICTS = "normal", "anomaly"
_UNFAMILIAR = {"unfamiliar": True}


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

    def __init__(self, data: Data, *, has_range: bool = True) -> None:
        self.data = data
        self._sensors, self._drift = SensorWatch(data, has_range=has_range), DriftWatch(data)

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


class RecentPredictions:
    """Makes a job's predictions, and remembers enough of the last few to report on them."""

    def __init__(self) -> None:
        self._recent: deque[tuple[int, bool]] = deque(maxlen=_RECENT)
        self._release = ""
        self.counts = Predicted()
        """Replaced whole, so that another thread may read it."""

    def make(
        self,
        job: str,
        model: ServedModel,
        batch: WindowBatch,
        fault: Fault | None,
        usual: Usual | None,
        now: float,
    ) -> list[dict[str, object]]:
        """The fields of each window's."""
        common: dict[str, object] = {"job": job, "release": int(model.release)}
        common |= {"sensor_fault": str(fault)} if fault else {}
        common |= {"personal": True} if PERSONAL in model.predictor.metadata else {}
        familiar = usual.familiar if usual and usual.release == model.release else None
        described, odd = list[Prediction](), list[bool]()
        size = max(1, _VALUES_AT_ONCE // batch.windows[0].size)
        for some in np.split(batch.windows, range(size, len(batch.windows), size)):
            described += describe(model.predictor, model.job, some)
            own = some[:, :, : len(model.profile.mean)]
            odd += familiar.misses(model.profile, own).tolist() if familiar else [False] * len(own)
        self._count(model, described, odd, now)
        for fields in described:
            if fields.get("probability", 0) is None:  # It has no class.
                del fields["probability"]
        return [
            {"time": place["time"], **place, **fields, **(_UNFAMILIAR if is_odd else {}), **common}
            for place, fields, is_odd in zip(batch.places(), described, odd, strict=True)
        ]

    def _count(
        self, model: ServedModel, described: list[Prediction], odd: list[bool], now: float
    ) -> None:
        if model.release != self._release:
            self._release = model.release
            self._recent.clear()
        places = {name: at for at, name in enumerate(model.profile.classes or _VERDICTS)}
        said = (places.get(str(each.get("prediction")), -1) for each in described)
        self._recent += zip(said, odd, strict=True)
        mix = Counter(number for number, _ in self._recent if number >= 0).most_common(MOST_NAMES)
        unfamiliar = sum(is_odd for _, is_odd in self._recent)
        self.counts = Predicted(int(model.release), now, len(self._recent), unfamiliar, dict(mix))
