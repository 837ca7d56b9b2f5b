"""The file that a device serves: a release, or one that the device has made from it."""

import math
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from covey.algorithms import has_personal_models
from covey.errors import CoveyError
from covey.faults import Code, Fault, FaultError, fault_of
from covey.job import Job
from covey.memo import Memo
from covey.predictor import PERSONAL, Predictor, metadata_of
from covey.revision import Revision
from covey.tasks import task_of
from covey.wire.messages import Release
from edge_agent.jobs.device_units import DeviceUnits
from edge_agent.jobs.runtime import check_memory
from edge_agent.jobs.views import Datasets
from edge_agent.jobs.work import Install, Installed

CALIBRATED = "covey.calibrated_from"
"""In a device's own model: the hash of the signed file behind it."""
_SWAPPING = threading.Lock()  # Installs and personal models come from different threads.


def is_calibrated_here(work: Install) -> bool:
    return bool(work.model and work.job and task_of(work.job).calibrates_on_device(work.job))


def lacking(fault: Fault, channels: Sequence[str], served: Sequence[str]) -> Fault | None:
    """If the fault is that the readings lack channels, beyond those of the `served` release."""
    names = [name for name in channels if name not in served]
    if fault.code is Code.NO_COLUMN:
        names = [name for name in names if name in fault.names]
    elif not (served and fault.code in (Code.SILENT_TOPIC, Code.NO_LOGS)):
        return None
    return Fault(Code.LACKS_SENSOR, tuple(names)) if names else None


class Installer:
    """Swaps the served file. A device's own model names, in its metadata, the release behind it."""

    def __init__(
        self,
        datasets: Datasets,
        swap: Callable[[bytes | None], None],
        installed: Callable[[], bytes | None],
        memo: Memo,
    ) -> None:
        self._datasets, self._swap, self._installed, self._memo = datasets, swap, installed, memo
        self._uncalibrated: Install | None = None

    def _serves(self, kind: str, release: Release) -> bool:
        return metadata_of(self._installed()).get(kind) == release.digest.hex()

    def install(self, work: Install) -> Installed:
        if work.model and work.file:
            self._memo(_smoke_test, work.file, work.model.revision)
        if work.adds_channels and (fault := self._lacking(work)):
            return Installed(work.release, fault)
        self._uncalibrated = None
        # After a restart its own model stays as it is, or a standing fault would become normal.
        if is_calibrated_here(work) and (
            self._serves(CALIBRATED, work.release) or self._calibrate(work)
        ):
            return Installed(work.release)
        with _SWAPPING:
            if not (
                work.job and has_personal_models(work.job) and self._serves(PERSONAL, work.release)
            ):
                self._swap(work.file)
        return Installed(work.release)

    def _lacking(self, work: Install) -> Fault | None:
        assert work.job is not None and work.model is not None
        try:
            self._datasets.view(work.job, work.model.revision).dataset.check()
        except CoveyError as error:
            return lacking(fault_of(error), work.model.revision.data.channels, work.served)
        return None

    def serve_instead(self, release: Release, plain: bytes, model: bytes) -> bool:
        """False if another release came first: a rollback does not wait for the tuning."""
        with _SWAPPING:
            served = self._installed()
            current = served == plain or self._serves(PERSONAL, release)
            if current and model != served:
                self._swap(model)
        return current

    def on_survey(self, job: Job) -> None:
        if self._uncalibrated:
            self._calibrate(replace(self._uncalibrated, job=job))

    def _calibrate(self, work: Install) -> bool:
        """False if the logs are not yet enough. Each survey then tries again."""
        assert work.job is not None and work.model is not None
        self._uncalibrated = work
        try:
            view = self._datasets.view(work.job, work.model.revision)
            held_out, seen = map(view.to_score, (view.dataset.held_out, view.dataset.train))
        except CoveyError:
            return False
        own, weights, release = view.revision, work.model.weights, work.release
        if view.task.has_device_units(view.job):
            own = DeviceUnits.of(view.dataset.summary(), own.profile).around(own)
        found = view.task.device_metadata(Predictor(own.render_head(weights)), held_out, seen)
        metadata = release.metadata | found | {CALIBRATED: release.digest.hex()}
        self._swap(own.render(weights, release.number, metadata))
        self._uncalibrated = None
        return True


def _smoke_test(model: bytes, revision: Revision) -> None:
    """The release must load on this device's onnxruntime, and give numbers for typical input."""
    check_memory(revision)
    predictor = Predictor(model, "the release")
    shape = (2, int(predictor.metadata["covey.window"]), len(revision.profile.mean))
    windows = np.random.default_rng(0).normal(revision.profile.mean, revision.profile.scale, shape)
    try:
        outputs, began = predictor(windows.astype(np.float32)), time.thread_time()
        predictor(windows.astype(np.float32))
    except Exception as error:  # onnxruntime's errors share no other base.
        raise CoveyError(f"its smoke test failed: {error}", "Upgrade onnxruntime.") from None
    if len(outputs) != len(windows) or not np.isfinite(outputs).all():
        raise CoveyError("its smoke test gave outputs that are not numbers")
    data, seconds = revision.data, (time.thread_time() - began) / len(windows)
    apart = data.step_seconds or math.inf
    if not revision.is_trainable and seconds > apart:
        raise FaultError(Fault(Code.TOO_SLOW_A_MODEL))
