"""A toy task: predict each window's highest reading of the first channel. It needs no labels."""

import numpy as np

from covey.data.rows import ExampleSpec
from covey.graph import losses
from covey.graph.objective import Objective, fitted
from covey.tasks.task import LOWER, Examples, Task, short


def peaks(windows, profile):
    return (windows[:, :, :1].max(1) - profile.mean[0]) / profile.scale[0]


class Peak(Task):
    architecture, baseline_name, ranking = "mlp", "the mean", {"rmse": LOWER}

    def example_spec(self, data):
        return ExampleSpec(data, "tag")  # The logs need no target column, but may have one.

    def examples(self, windows, profile):
        every = np.arange(len(windows))
        return Examples(windows, every, peaks(windows.take(every), profile).astype(np.float32))

    def objective(self, model):
        y = fitted(model.job, model.network(model.normalised, 1), "peak", 1)
        targets = model.targets(1)
        return Objective(
            [model.windows, targets], {"peak": y}, losses.error_loss("mse", y - targets)
        )

    def loss(self, outputs, targets, profile):
        return ((outputs - targets) ** 2)[:, 0]

    def baseline(self, windows, data, profile):
        return np.zeros((len(windows), 1))

    def metrics(self, test, outputs):
        truth = test.each(lambda _, windows: peaks(windows, test.profile))
        return {"rmse": float(np.sqrt(((outputs - truth) ** 2).mean()))}

    def predictions(self, model, data, outputs):
        mean, scale = model.profile.mean[0], model.profile.scale[0]
        return [{"prediction": short(mean + scale * y)} for (y,) in outputs]
