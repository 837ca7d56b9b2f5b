"""Logistic regression on every reading in the window: `linear`, under a classifier's loss."""

from covey import layers


def build(x: layers.Tensor, outputs: int) -> layers.Tensor:
    return layers.dense(layers.flatten(x), outputs, gain=0, name="head")
