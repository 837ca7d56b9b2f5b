"""Which of a device's windows a model can learn from, or be scored on."""

import numpy as np

from covey.data import Windows
from covey.data.view import thinned
from covey.errors import CoveyError
from covey.logs.names import listed
from covey.scoring import fleet_labels
from covey.wire.setup import Kit

_MAX_SCORED_WINDOWS = 2000


def usable(windows: Windows, kit: Kit) -> tuple[np.ndarray, np.ndarray | None]:
    """The windows that the model can use, and every window's target in the model's terms."""
    profile = kit.profile
    if not len(windows):
        raise CoveyError("it has too few windows", "Collect more data, or lower data.window.")
    if windows.targets is None or profile.target_mean:
        return np.arange(len(windows)), windows.targets
    if kit.plan.metadata["covey.task"] in ("cluster", "pretrain"):
        return np.arange(len(windows)), None
    if not profile.classes:
        return _normal(windows, windows.targets[:, 0]), None
    labels = fleet_labels(windows.targets, windows.classes, profile.classes)
    if labels.max() < 0:
        raise CoveyError(
            f"none of its classes ({', '.join(windows.classes[:5])}) is one of the model's "
            f"({', '.join(profile.classes[:10])})",
            "Correct its labels, or start a new job that includes them.",
        )
    return np.flatnonzero(labels >= 0), labels


def unknown_classes(windows: Windows, kit: Kit) -> tuple[str, ...]:
    """A note, if some labels are of no use. It may quote them, so it stays on the device."""
    known = kit.profile.classes
    classifies = kit.plan.metadata["covey.task"] == "classify"
    if not classifies or not (others := [name for name in windows.classes if name not in known]):
        return ()
    return (
        f"its windows of {listed(others)} are left out: the model's classes are {listed(known)}",
    )


def scored(windows: Windows, kit: Kit) -> tuple[np.ndarray, np.ndarray | None]:
    """As `usable`, but no more windows than a score needs."""
    indices, targets = usable(windows, kit)
    return thinned(indices, _MAX_SCORED_WINDOWS), targets


def _normal(windows: Windows, flags: np.ndarray) -> np.ndarray:
    """An anomaly model learns from the windows that hold no row known to be an anomaly."""
    known = np.r_[windows.starts[np.nan_to_num(flags) != 0] + windows.window - 1, np.inf]
    following = known[np.searchsorted(known, windows.starts)]
    normal = np.flatnonzero(following >= windows.starts + windows.window)
    if not len(normal):
        raise CoveyError(
            "its windows are all labelled as anomalies",
            "Label normal rows 0 or leave them empty, or collect some normal data.",
        )
    return normal
