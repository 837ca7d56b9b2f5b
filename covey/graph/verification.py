"""Checks a training step against onnxruntime's own operators, on the model itself.

The step runs lowered operators and our gradient rules. A release runs the operators as the model
has them. On a made-up batch the two must give one loss, and the step's gradient must be finite and
be the slope of that loss.
"""

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np
import onnxruntime
from onnx import numpy_helper

from covey.graph.autodiff import FLAT
from covey.graph.export import export_graph, export_header
from covey.graph.importer.reading import one_line
from covey.graph.lowering import expand_own
from covey.graph.objective import Objective
from covey.graph.selection import Selection
from covey.graph.step import build_step
from covey.graph.tensor import Tensor, walk
from covey.graph.training_mode import for_training
from covey.job.model import Optimiser

Feed = dict[str, np.ndarray]
Arrays = Sequence[np.ndarray]

_WINDOWS = 4
_TRIALS = 3
_LOSS_TOLERANCE = 1e-4
_CHANGES = 4e-3, 1e-3, 2.5e-4
"""The shares by which finite differences aim to change the loss. float32 can't show much less."""


def step_fault(
    objective: Objective, chosen: Selection, values: Mapping[Tensor, np.ndarray]
) -> str | None:
    """How a step of training departs from the model, if it does.

    A good model can fail one trial by chance, on a kink or a tie, so a fault must show in all.
    """
    try:
        graphs = _Graphs(objective, chosen, values)
        faults = []
        for seed in range(_TRIALS):
            random = np.random.default_rng(seed)
            if (batch := graphs.draw_batch(random)) is None:
                continue
            if (fault := graphs.compare(batch, random)) is None:
                return None
            faults.append(fault)
    except Exception as error:  # onnxruntime's errors share no other base.
        return f"onnxruntime can't run it: {one_line(error)}"
    return faults[0] if faults else None


class _Graphs:
    """A model's loss, and its step, each loaded in onnxruntime."""

    def __init__(
        self, objective: Objective, chosen: Selection, values: Mapping[Tensor, np.ndarray]
    ) -> None:
        # After one step from rest at a rate of 1, the velocity is the gradient.
        plain = Optimiser(name="sgd", momentum=0.5, clip=0)
        step = build_step(objective.loss, chosen.trained, chosen.statistics, plain)
        training = for_training(objective.loss, chosen.statistics)
        self._data, self._trained = [*objective.inputs, *training.noise], chosen.trained
        self._first = [values[x] for x in chosen.trained]
        self._statistics = _flat([values[x] for x in chosen.statistics])
        # Rounding has no gradient, though many small stairs look like a slope.
        self._stairs = any(node.op in FLAT for node in walk([objective.loss]))

        def session(
            inputs: list[Tensor], outputs: dict[str, Tensor], fixed: list[Tensor]
        ) -> onnxruntime.InferenceSession:
            model = export_header([objective.loss])[0]
            model.graph.CopyFrom(export_graph("check", inputs, outputs))
            stored = (numpy_helper.from_array(values[x], x.node["name"]) for x in fixed)
            model.graph.initializer.extend(stored)
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 4
            return onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"]
            )

        self._step = session([*objective.inputs, *step.inputs], step.outputs, [*chosen.frozen])
        self._model = session(
            [*self._data, *chosen.trained],
            {"loss": expand_own([training.loss])[0]},
            [*chosen.frozen, *chosen.statistics],
        )

    def draw_batch(self, random: np.random.Generator) -> Feed | None:
        """None if the model's own loss is not a number, as it may not be on made-up readings."""
        for centre, spread in ((0, 1), (1, 0.1)):  # It may take only positive ones.
            batch = {x.node["name"]: _draw(x, centre, spread, random) for x in self._data}
            with contextlib.suppress(Exception):  # An index that is out of range, say.
                if np.isfinite(self._loss(batch, self._first)):
                    return batch
        return None

    def compare(self, batch: Feed, random: np.random.Generator) -> str | None:
        if not np.isfinite(_flat(self._stepped(batch, self._first)[1])).all():
            return "one step turns its weights NaN or infinite"
        # Weights that start at zero sit on kinks, and hide the layers below them.
        sizes = [max(float(np.sqrt(np.mean(np.square(w)))), 0.01) for w in self._first]
        weights = [
            w + random.standard_normal(w.shape, np.float32) * np.float32(0.05 * size)
            for w, size in zip(self._first, sizes, strict=True)
        ]
        expected, (found, gradients) = self._loss(batch, weights), self._stepped(batch, weights)
        if abs(found - expected) > _LOSS_TOLERANCE * abs(expected) + 1e-6 or (
            np.isfinite(expected) and not np.isfinite(found)
        ):
            return f"a step has a loss of {found:.6g} where the model's is {expected:.6g}"
        if self._stairs or not np.isfinite(_flat(gradients)).all():
            return None
        way = [np.sign(g) * np.float32(size) for g, size in zip(gradients, sizes, strict=True)]
        if (ratio := self._slope_ratio(batch, weights, gradients, way, abs(expected))) is not None:
            return f"the model's loss changes {ratio:.2g} times as fast as a step's gradient says"
        return None

    def _slope_ratio(
        self, batch: Feed, weights: Arrays, gradients: Arrays, way: Arrays, loss: float
    ) -> float | None:
        """The true slope over the gradient's, if finite differences agree on one that is not 1."""
        gradient, ratios = _flat(gradients).astype(float), []
        slope = gradient @ _flat(way)
        for change in _CHANGES:
            if not 0 < change * loss < 0.1 * slope:  # Too flat to measure.
                return None
            ends = [
                [w + d * np.float32(length) for w, d in zip(weights, way, strict=True)]
                for length in (change * loss / slope, -change * loss / slope)
            ]
            said = gradient @ (_flat(ends[0]) - _flat(ends[1]))
            rise = self._loss(batch, ends[0]) - self._loss(batch, ends[1])
            if not said or abs(rise / said - 1) < 0.15:
                return None
            ratios.append(rise / said)
        return ratios[-1] if np.ptp(ratios) < 0.05 * max(1, abs(ratios[-1])) else None

    def _loss(self, batch: Feed, weights: Arrays) -> float:
        named = {x.node["name"]: np.asarray(w) for x, w in zip(self._trained, weights, strict=True)}
        return float(self._model.run(None, batch | named)[0])

    def _stepped(self, batch: Feed, weights: Arrays) -> tuple[float, Arrays]:
        """The loss, and the gradient of each tensor."""
        flat = _flat(weights)
        feed = {"rate": np.array(1, np.float32), "weights": flat, "velocity": np.zeros_like(flat)}
        feed |= {"statistics": self._statistics} if self._statistics.size else {}
        loss, gradient = self._step.run(["loss", "next_velocity"], batch | feed)
        parts = np.split(gradient, np.cumsum([w.size for w in weights])[:-1])
        return float(loss), [part.reshape(w.shape) for part, w in zip(parts, weights, strict=True)]


def _draw(x: Tensor, centre: float, spread: float, random: np.random.Generator) -> np.ndarray:
    shape = (_WINDOWS, *x.shape[1:])
    if x.dtype.kind != "f":  # Labels. Every classifier has the first two classes.
        return (np.arange(_WINDOWS) % 2).astype(x.dtype)
    if x.node["name"].startswith("noise"):
        return random.random(shape, np.float32)
    return random.normal(centre, spread, shape).astype(np.float32)


def _flat(arrays: Arrays) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.float32), *map(np.ravel, arrays)])
