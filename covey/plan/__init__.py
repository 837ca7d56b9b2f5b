"""The plan: what a device needs to train a model and to rebuild its releases.

Nothing here imports `onnx`. The compiler in `covey.compiler` makes plans on the aggregator.
"""

from covey.plan.record import Head, Plan, TensorSpec, render_model, render_step
from covey.plan.schedule import learning_rate
from covey.plan.seeding import seeded_weights
from covey.plan.trainer import Trainer

__all__ = [
    "Head",
    "Plan",
    "TensorSpec",
    "Trainer",
    "learning_rate",
    "render_model",
    "render_step",
    "seeded_weights",
]
