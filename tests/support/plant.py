"""Made-up pumps whose logs grow: with a fourth state, a third sensor, or labels that are wrong."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

STATES = {"idle": 0, "run": 1, "stall": 2, "cavitation": 3}
START = 1_790_000_000


def rows(state, count, seed):
    """Flow, heat and hum. Cavitation has an idle pump's levels, and shakes."""
    random, number = np.random.default_rng(seed), STATES[state]
    level, swing = number % 3, np.sin(np.arange(count) * (0.3 + number % 3))
    shake = 4 * (-1.0) ** np.arange(count) * (state == "cavitation")
    flow = 10 + 2 * level + swing + shake + random.normal(0, 0.5, count)
    heat = 300 + 20 * (level == 1) + random.normal(0, 10, count)
    return np.c_[flow, heat, 5 * number + random.normal(0, 1, count)]


class Pump:
    """One device's folder of logs, with ten rows a second."""

    def __init__(self, folder, seed, hum=False):
        self.folder, self._seed, self._row, self._files = folder, seed, 0, 0
        folder.mkdir(parents=True, exist_ok=True)
        self.new_file(hum)

    @property
    def now(self):
        return START + self._row / 10

    def new_file(self, hum):
        self._hum, self._files = hum, self._files + 1
        self._path = self.folder / f"log-{self._files}.csv"
        self._path.write_text(f"time,flow,heat,{'hum,' * hum}state\n")
        return self

    def run(self, state, count=200, label=None):
        """Returns the times of its first and last rows."""
        first, label = self.now, state if label is None else label
        with self._path.open("a") as file:
            for row in rows(state, count, [self._seed, self._row]):
                cells = ",".join(f"{each:.3f}" for each in row[: 2 + self._hum])
                file.write(f"{self.now:.1f},{cells},{label}\n")
                self._row += 1
        return first, self.now - 0.1

    def cycle(self, count=200, labels=("idle", "run", "stall")):
        for state, label in zip(STATES, labels, strict=False):
            self.run(state, count, label)
        return self


def make_pumps(folder, count=3, rows=200):
    return [Pump(folder / f"pump-{index}", index).cycle(rows) for index in range(count)]


def nearest_mean_model(states, channels=2, window=8, wrong=False):
    """A model that nobody trained here: it takes flat windows, and gives logits."""
    examples = [rows(each, 4000, 0)[:, :channels].reshape(-1, window, channels) for each in states]
    means = np.array([each.mean((0, 1)) for each in examples])[:: -1 if wrong else 1]
    precision = 1 / np.mean([each.mean(1).var(0) for each in examples], 0)
    weight = np.tile((means * precision).T / window, (window, 1))
    values = {"w": weight, "b": -0.5 * (means**2 * precision).sum(1)}
    graph = helper.make_graph(
        [helper.make_node("Gemm", ["x", "w", "b"], ["y"])],
        "nearest",
        [helper.make_tensor_value_info("x", TensorProto.DOUBLE, ["n", window * channels])],
        [helper.make_tensor_value_info("y", TensorProto.DOUBLE, ["n", len(states)])],
        [numpy_helper.from_array(each, name) for name, each in values.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return model.SerializeToString()


def forest(states, channels=2, window=8):
    """As scikit-learn users export one: with its labels, and a map of probabilities."""
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    parts = [rows(each, 8000, 1)[:, :channels].reshape(-1, window * channels) for each in states]
    x, y = np.concatenate(parts).astype(np.float32), np.repeat(states, len(parts[0]))
    return to_onnx(RandomForestClassifier(30, random_state=0).fit(x, y), x[:1]).SerializeToString()
