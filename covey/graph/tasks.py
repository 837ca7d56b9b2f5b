"""What surrounds an architecture for each task: units, the loss, and the released output."""

import numpy as np
from msgspec.structs import replace

from covey.errors import InputError, did_you_mean
from covey.graph import losses, ops
from covey.graph.clusters import nearest_centre
from covey.graph.masking import restore_hidden
from covey.graph.objective import Network, Objective, fitted
from covey.graph.pretrained import Pretrained
from covey.graph.tensor import BATCH, Tensor, constant, placeholder, scope
from covey.job import Job
from covey.profile import Profile


def build_objective(job: Job, profile: Profile, network: Network) -> Objective:
    windows = placeholder("windows", [BATCH, job.data.window, len(job.data.channels)])
    if job.model.task == "cluster":
        return nearest_centre(job, profile, windows)
    if job.model.start:
        profile = Pretrained.read(job).units(profile)
    if not job.model.normalise:
        channels = windows.shape[2]
        profile, x = replace(profile, mean=(0.0,) * channels, scale=(1.0,) * channels), windows
    else:
        with scope("normalise"):
            x = (windows - profile.mean) / profile.scale
    tasks = {"classify": _classify, "anomaly": _reconstruct, "pretrain": restore_hidden}
    return tasks.get(job.model.task, _predict)(job, profile, network, windows, x)


def stand_in_profile(job: Job, network: Network) -> Profile:
    """For checks before any device has reported. It has as many classes as the network gives."""
    channels = len(job.data.channels)
    targets = channels if job.model.task == "forecast" and job.data.target is None else 1
    classes = 0
    if job.model.task == "classify":
        y = network(placeholder("windows", [BATCH, job.data.window, channels]), 2)
        classes = max(y.size // BATCH, 2)
    names = tuple(str(index) for index in range(classes))
    return Profile(
        (0.0,) * channels,
        (1.0,) * channels,
        names,
        (1,) * classes,
        (0.0,) * targets,
        (1.0,) * targets,
    )


def _classify(
    job: Job, profile: Profile, network: Network, windows: Tensor, x: Tensor
) -> Objective:
    classes = len(profile.classes)
    y, implied = _logits(network(x, classes))
    loss = job.model.loss or implied
    sizes = [classes, 1] if classes == 2 else [classes]
    logits = fitted(job, y, f"class ({', '.join(profile.classes):.200})", *sizes)
    labels = placeholder("targets", [BATCH], np.int64)
    with scope("output"):
        if logits.shape[1] < classes:
            loss, scores = "binary_cross_entropy", ops.pad(logits, {1: (1, 0)})
        elif loss == "binary_cross_entropy":
            scores = -ops.elementwise("Softplus", -logits)  # Sigmoids, scaled to sum to 1.
        else:
            scores = logits
        probabilities = ops.softmax(scores)
    with scope("loss"):
        value = losses.class_loss(loss, logits, labels, _class_weights(job, profile))
    return Objective([windows, labels], {"probabilities": probabilities}, value)


def _logits(y: Tensor) -> tuple[Tensor, str]:
    """What goes into a model's own final Softmax or Sigmoid, and the loss that it implies."""
    node = _unshaped(y).node
    if node.op == "Concat" and len(node.inputs) == 2:  # [1 - p, p], as scikit-learn writes it.
        complement, p = map(_unshaped, node.inputs)
        if complement.node.op == "Sub" and _unshaped(complement.node.inputs[1]) is p:
            node = p.node if p.node.op == "Sigmoid" else node
    if node.op == "Log" and _unshaped(node.inputs[0]).node.op == "Softmax":
        node = _unshaped(node.inputs[0]).node
    if node.op not in ("Softmax", "LogSoftmax", "Sigmoid"):
        return y, "cross_entropy"
    loss = "binary_cross_entropy" if node.op == "Sigmoid" else "cross_entropy"
    return ops.reshape(node.inputs[0], [BATCH, -1]), loss


def _unshaped(x: Tensor) -> Tensor:
    return x.node.inputs[0] if x.node.op == "Reshape" else x


def _class_weights(job: Job, profile: Profile) -> np.ndarray:
    setting = job.model.class_weights
    if setting == "balanced":
        counts = np.maximum(profile.class_counts, 1)
        return counts.sum() / (len(counts) * counts)
    named = setting if isinstance(setting, dict) else {}
    for name in named:
        if name not in profile.classes:
            raise InputError(
                f'model.class_weights names "{name}", which no device has reported',
                f"The classes are: {', '.join(profile.classes)}."
                + did_you_mean(name, profile.classes),
            )
    return np.array([named.get(name, 1.0) for name in profile.classes])


def _predict(job: Job, profile: Profile, network: Network, windows: Tensor, x: Tensor) -> Objective:
    count, channels, target = len(profile.target_mean), job.data.channels, job.data.target
    y = fitted(job, network(x, count), "target", count)
    targets = placeholder("targets", [BATCH, count])
    with scope("output"):
        base = constant(profile.target_mean)
        if job.model.task == "forecast" and job.data.can_persist:
            # The model predicts a change, so it starts out level with persistence.
            base = ops.reshape(
                ops.take(windows, 1, job.data.window - 1, job.data.window), [BATCH, -1]
            )
            if target is not None:
                base = ops.take(base, 1, channels.index(target), channels.index(target) + 1)
        values = y * profile.target_scale + base
    with scope("loss"):
        error = y - (targets - base) / profile.target_scale
        loss = losses.error_loss(job.model.loss or "mse", error)
    return Objective([windows, targets], {"values": values}, loss)


def _reconstruct(
    job: Job, profile: Profile, network: Network, windows: Tensor, x: Tensor
) -> Objective:
    count = x.size // BATCH
    y = ops.reshape(fitted(job, network(x, count), "reading in the window", count), x.shape)
    with scope("output"):
        error = y - x
        score = ops.reduce("ReduceMean", error * error, [1, 2], keep=False)
        outputs = {"score": score, "reconstruction": y * profile.scale + profile.mean}
    with scope("loss"):
        return Objective([windows], outputs, losses.error_loss(job.model.loss or "mse", error))
