"""The file that a device serves: a release, or one that the device has made from it."""

import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

from covey.data import Dataset
from covey.errors import CoveyError
from covey.job import Job
from covey.predictor import Predictor
from covey.reuse import reusable
from covey.state.files import write_atomically
from covey.wire.setup import Kit
from edge_agent.core.work import (
    Install,
    Installed,
    Personalise,
)
from edge_agent.learning import personal
from edge_agent.learning.baseline import Baseline, has_own_baseline, is_calibrated
from edge_agent.learning.usable import scored

_SWAPPING = threading.Lock()  # Installs and personal models come from different threads.


class Installer:
    def __init__(
        self,
        dataset: Callable[[Job], Dataset],
        swap: Callable[[bytes | None], None],
        installed: Callable[[], bytes | None],
    ) -> None:
        self._dataset, self._swap, self._installed = dataset, swap, installed
        self._uncalibrated: Install | None = None

    def install(self, work: Install) -> Installed:
        if work.model is not None:
            _smoke_test(work.model, work.kit)
        self._uncalibrated = None
        own = work.model is not None and work.job is not None and has_own_baseline(work.job)
        # After a restart its own model stays as it is, or a standing fault would become normal.
        if own and (is_calibrated(self._installed(), work.release) or self._calibrate(work)):
            return Installed(work.release)
        with _SWAPPING:
            tunes = work.job is not None and work.job.personal.layers
            if not (tunes and personal.is_personal(self._installed(), work.release)):
                self._swap(work.model)
        return Installed(work.release)

    def serve_instead(self, work: Personalise, model: bytes) -> bool:
        """A rollback does not wait for the tuning, and the tuning must not undo it."""
        plain = personal.plain_release(work)
        with _SWAPPING:
            served = self._installed()
            current = served == plain or personal.is_personal(served, work.release)
            if current and model != served:
                self._swap(model)
        return current

    def on_survey(self) -> None:
        if self._uncalibrated:
            self._calibrate(self._uncalibrated)

    def _calibrate(self, work: Install) -> bool:
        """False if the logs are not yet enough. Each survey then tries again."""
        assert work.job is not None and work.weights is not None
        self._uncalibrated = work
        try:
            dataset = self._dataset(work.job)
            normal = dataset.held_out, scored(dataset.held_out, work.kit)[0]
        except CoveyError:
            return False
        baseline = Baseline.of(dataset.summary(), work.kit.profile)
        self._swap(baseline.calibrate(work.kit, work.weights, work.release, normal, work.job))
        self._uncalibrated = None
        return True


@reusable
def _smoke_test(model: bytes, kit: Kit) -> None:
    """The release must load on this device's onnxruntime, and give numbers for typical input."""
    predictor = Predictor(model, "the release")
    shape = (2, int(predictor.metadata["covey.window"]), len(kit.profile.mean))
    windows = np.random.default_rng(0).normal(kit.profile.mean, kit.profile.scale, shape)
    try:
        outputs = predictor(windows.astype(np.float32))
    except Exception as error:  # onnxruntime's errors share no other base.
        raise CoveyError(f"its smoke test failed: {error}", "Upgrade onnxruntime.") from None
    if len(outputs) != len(windows) or not np.isfinite(outputs).all():
        raise CoveyError("its smoke test gave outputs that are not numbers")


def swap_file(path: Path, model: bytes | None) -> None:
    """Puts a release at `path`. A reader sees the old file or the new one, never a mixture."""
    if model is None:
        path.unlink(missing_ok=True)
    elif not path.exists() or path.read_bytes() != model:
        write_atomically(path, model)
