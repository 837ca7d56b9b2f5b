"""The demo's data, written out as the logs that each wearer's watch would have.

Ten people did seven shoulder exercises with a smartwatch on each wrist. Burns, Leung, Hardisty,
Whyne, Henry and McLachlin collected and labelled the recordings (arXiv:1802.01489), and
published them in the seglearn package, under its BSD licence.
"""

import hashlib
import io
import pickle
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from covey.errors import CoveyError

_FILE = "seglearn/data/watch_dataset.npy"
_SHA256 = "eb122f23cdf06ef6bd6c6c5312958ec5cf9d038e2e6d457b8081662c75a42537"
_RATE = 50
TRAINING_WEARERS = 8

JOB = """\
name = "shoulder-exercises"

[data]
channels = ["ax", "ay", "az", "wx", "wy", "wz"]
target = "exercise"
window = 128
stride = 64

[model]
task = "classify"

[train]
min_devices = 8
"""
"""With the default network, which takes gradient rounds."""
SOLVED_JOB = JOB.replace(
    'task = "classify"',
    'task = "classify"\narchitecture = "features"\noptions = { kernels = 300 }',
)
"""More kernels score better on wearers who are left out, but would make the demo slow."""


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("numpy.core.multiarray", "_reconstruct"):
            return np.zeros(0).__reduce__()[0]  # NumPy 2 has moved it.
        if (module, name) in {("numpy", "ndarray"), ("numpy", "dtype"), ("_codecs", "encode")}:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed")


def _load() -> dict[str, Any]:
    install = "In Covey's checkout, run: pip install '.[demo]'"
    try:
        content = Path(str(metadata.distribution("seglearn").locate_file(_FILE))).read_bytes()
    except (metadata.PackageNotFoundError, FileNotFoundError):
        raise CoveyError("the demo's data comes with Covey's \"demo\" extra", install) from None
    if hashlib.sha256(content).hexdigest() != _SHA256:
        raise CoveyError("the installed seglearn has other data than version 1.2.5", install)
    file = io.BytesIO(content)
    np.lib.format.read_magic(file)
    np.lib.format.read_array_header_1_0(file)
    recordings: dict[str, Any] = _ArraysOnly(file, encoding="latin1").load().item()
    return recordings


def logs() -> dict[str, bytes]:
    """By path: a folder for each wearer, under `fleet/` or `test/`, and a file for each set."""
    data, files = _load(), {}
    header = ",".join(["time", *data["X_labels"], "exercise"])
    for rows, label, wearer, side in zip(
        *(data[k] for k in ("X", "y", "subject", "side")), strict=True
    ):
        folder = f"{'fleet' if wearer <= TRAINING_WEARERS else 'test'}/wearer-{int(wearer):02}"
        exercise = data["y_labels"][label]
        line = "%.2f" + ",%.6f" * rows.shape[1] + f",{exercise}\n"
        lines = (line % (index / _RATE, *row) for index, row in enumerate(rows.tolist()))
        name = f"{exercise.lower()}-{'right' if side else 'left'}.csv"
        files[f"{folder}/{name}"] = (header + "\n" + "".join(lines)).encode()
    return files


def write_logs(out: Path) -> None:
    for name, content in logs().items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(content)
