"""Turns a batch of windows into a model's inputs.

Whatever else a forecast reads travels as further channels: the coming values of the known channels
in a window's last rows, and then the calendar; or else its neighbours' readings. An image's rows
are its pixels, from 0 to 1.
"""

import math

import numpy as np
import onnxruntime

KNOWN, CALENDAR, NEIGHBOURS = _FURTHER = "known", "calendar", "neighbours"
NEIGHBOUR_CHANNELS = 3


class Feeder:
    """For one loaded model, or its training step."""

    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        first, *others = session.get_inputs()
        self._name, self.shape = first.name, first.shape[1:]
        self.takes_images = first.type == "tensor(uint8)" and len(self.shape) == 3
        self._others = {x.name: x.shape[1:] for x in others if x.name in _FURTHER}

    def __call__(self, windows: np.ndarray) -> dict[str, np.ndarray]:
        """Made-up windows may lack the further channels, which are then 0. A model that reads no
        neighbours may be given theirs, as a rival may."""
        if self.takes_images:
            side = math.isqrt(windows.shape[1])
            pixels = np.rint(windows.clip(0, 1) * 255).astype(np.uint8)
            return {self._name: pixels.reshape(-1, side, side, 3)}
        if not self._others:
            near = self.shape[-1:] == [windows.shape[-1] - NEIGHBOUR_CHANNELS]
            own = windows[:, :, :-NEIGHBOUR_CHANNELS] if near else windows
            return {self._name: np.ascontiguousarray(own)}
        at = self.shape[1]
        width = at + sum(shape[-1] for shape in self._others.values())
        windows = np.pad(windows, [(0, 0), (0, 0), (0, width - windows.shape[2])])
        feed = {self._name: windows[:, :, :at]}
        for name, shape in self._others.items():
            rows = -1 if name == CALENDAR else slice(-shape[0], None)
            feed[name], at = windows[:, rows, at : at + shape[-1]], at + shape[-1]
        return {name: np.ascontiguousarray(values) for name, values in feed.items()}
