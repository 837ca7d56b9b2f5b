"""Runs a stranger's model in a process of its own, to measure it before any device is sent it."""

import resource
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import numpy as np

from covey.errors import CoveyError, InputError
from covey.job import Job
from covey.predictor import Predictor
from covey.profile import Profile

_BATCH, _SECONDS = 8, 60


class TrialRun(msgspec.Struct, frozen=True):
    """What a model gave for some made-up windows, and what that cost."""

    error: str = ""
    values: int = 0
    """For each window."""
    probabilities: bool = False
    megabytes: float = 0.0
    milliseconds: float = 0.0
    """Of one core, for each window."""


def run_trial(model: bytes, name: str, job: Job, profile: Profile) -> TrialRun:
    """Raises `InputError` if it fails, or is beyond the job's limits."""
    request, limits = msgspec.msgpack.encode((model, job.data.window, profile)), job.release
    command, smaller = [sys.executable, "-P", "-m", __name__], "Propose a smaller model"
    try:
        done = subprocess.run(command, input=request, capture_output=True, timeout=_SECONDS)
        trial = msgspec.msgpack.decode(done.stdout, type=TrialRun)
    except subprocess.TimeoutExpired:
        raise InputError(f"{name} gave no answer in {_SECONDS} s", f"{smaller}.") from None
    except msgspec.DecodeError:
        trial = TrialRun("it crashed onnxruntime, or ran out of memory")
    if trial.error:
        raise InputError(
            f"{name} does not run: {trial.error}",
            "It needs standard operators, and an input whose batch may be of any size.",
        )
    for used, most, what, key in (
        (trial.megabytes, limits.memory_mb, "MB of memory", "memory_mb"),
        (trial.milliseconds, limits.window_ms, "ms for a window", "window_ms"),
    ):
        if used > most:
            raise InputError(
                f"{name} takes {used:.3g} {what}, and release.{key} is {most:g}",
                f"{smaller}, or raise that if the devices can bear it.",
            )
    return trial


def _megabytes() -> float:
    """The most that this process has held. On Linux, `ru_maxrss` would start at its parent's."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1e3


def _measure() -> TrialRun:
    before = _megabytes()
    request = sys.stdin.buffer.read()
    model, window, profile = msgspec.msgpack.decode(request, type=tuple[bytes, int, Profile])
    shape = _BATCH, window, len(profile.mean)
    windows = np.random.default_rng(0).normal(profile.mean, profile.scale, shape).astype(np.float32)
    try:
        predictor = Predictor(model, "it")
        predictor(windows[:1])
        began = time.process_time()
        outputs = predictor(windows).reshape(_BATCH, -1)
    except Exception as error:  # onnxruntime's errors share no other base.
        text = error.cause if isinstance(error, CoveyError) else str(error)
        return TrialRun(" ".join(text.split())[-300:])
    milliseconds = 1000 * (time.process_time() - began) / _BATCH
    if not np.isfinite(outputs).all():
        return TrialRun("its outputs are not all numbers")
    probabilities = bool(outputs.min() > -1e-3 and np.abs(outputs.sum(1) - 1).max() < 0.05)
    return TrialRun("", outputs.shape[1], probabilities, _megabytes() - before, milliseconds)


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.msgpack.encode(_measure()))
