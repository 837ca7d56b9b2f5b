"""Runs an exported model on windows of raw sensor values."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import onnxruntime

from covey.data import Windows
from covey.errors import CoveyError, InputError
from covey.plan.feed import Feeder
from covey.profile import Profile

THRESHOLD = "covey.threshold"
CLEAR = "covey.clear"
"""The score under which an event ends."""
RUNNING = "covey.running"
"""In a device's own model of normal: each channel's usual size."""
SETTINGS = "covey.settings"
"""The sections of the job, besides `[data]`, that it takes to use the model."""
PERSONAL = "covey.personal_from"
"""In a personal model: the hash of the signed file that it was tuned from."""
MEMORY = "covey.memory_mb"
"""In a proposed model: what it took to load and run."""

_VALUES_A_BATCH = 1 << 13  # Keeps a small device's peak memory at what training needs anyway.

T = TypeVar("T")


class Predictor:
    """An exported model, loaded in onnxruntime."""

    def __init__(
        self, model: bytes, name: str = "the model", threads: int = 1, *, optimise: bool = True
    ) -> None:
        options = onnxruntime.SessionOptions()
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        # Or an int8 model's sums could saturate on an x86 processor that lacks VNNI.
        options.add_session_config_entry("session.x64quantprecision", "1")
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        try:
            self._session = onnxruntime.InferenceSession(
                model, options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # onnxruntime's errors share no other base.
            raise InputError(
                f"onnxruntime can't load {name}: {' '.join(str(error).split())[-200:]}",
                "Give it a whole ONNX file, as `covey export` writes.",
            ) from None
        self.name = name
        self._feeder = Feeder(self._session)
        self.window_shape: list[int] | None = (
            None if self._feeder.takes_images else self._feeder.shape
        )
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    @classmethod
    def from_file(cls, path: Path) -> "Predictor":
        try:
            return cls(path.read_bytes(), str(path))
        except OSError as error:
            raise InputError(
                f"can't read the model {path}: {error.strerror}",
                "Check the path; `covey export -o model.onnx` writes one.",
            ) from None

    @property
    def classes(self) -> tuple[str, ...]:
        known = "covey.classes" in self.metadata
        return self._entry("covey.classes", tuple[str, ...]) if known else ()

    @property
    def threshold(self) -> float | None:
        """An anomaly score above it is an alarm."""
        return self._entry(THRESHOLD, float) if THRESHOLD in self.metadata else None

    @property
    def clear(self) -> float | None:
        return self._entry(CLEAR, float) if CLEAR in self.metadata else self.threshold

    @property
    def running(self) -> tuple[float, ...]:
        return self._entry(RUNNING, tuple[float, ...]) if RUNNING in self.metadata else ()

    @property
    def profile(self) -> Profile:
        return self._entry("covey.profile", Profile)

    def _entry(self, key: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(self.metadata[key], type=kind)
        except (KeyError, msgspec.DecodeError):
            raise InputError(
                f"{self.name} has no readable {key} in its metadata",
                "Use a model that Covey released: `covey export -o model.onnx`.",
            ) from None

    def __call__(self, windows: np.ndarray) -> np.ndarray:
        return self.every_output(windows)[0]

    def every_output(self, windows: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, self._feeder(windows))

    def named_outputs(self, windows: np.ndarray) -> dict[str, np.ndarray]:
        """In their order. A proposed model, or an older release, may lack all but the first."""
        names = (each.name for each in self._session.get_outputs())
        return dict(zip(names, self.every_output(windows), strict=True))


def outputs_for(
    predict: Callable[[np.ndarray], np.ndarray], windows: Windows, indices: np.ndarray
) -> np.ndarray:
    return np.concatenate([predict(batch) for _, batch in in_batches(windows, indices)])


def in_batches(
    windows: Windows, indices: np.ndarray, values: int = _VALUES_A_BATCH
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The indices in slices of bounded size, each with its windows."""
    if len(indices):
        size = max(1, values // windows.take(indices[:1]).size)
        for start in range(0, len(indices), size):
            yield indices[start : start + size], windows.take(indices[start : start + size])


def metadata_of(model: bytes | None) -> dict[str, str]:
    """Empty if there is no model, or it is damaged."""
    try:
        return Predictor(model or b"").metadata
    except CoveyError:
        return {}
