"""A forecast of the change ahead, from a device's readings and how its neighbours' differ.

A linear layer reads them all, and beside it a small hidden layer learns what holds only at some
levels, such as a queue that is about to arrive.
"""

from covey import layers


def build(x: layers.Tensor, outputs: int, width: int = 32) -> layers.Tensor:
    _, rows, channels = x.shape
    latest = layers.last(x)
    gaps = x - layers.reshape(latest, [1, channels])
    # Older rows count for less, so that one learning rate suits a window of any length.
    gaps = gaps * [[(rows - row) ** -0.5] for row in range(rows)]
    features = layers.concat([layers.flatten(gaps), latest * 0.5])
    hidden = layers.relu(layers.dense(features, width, gain=1.4))
    return layers.dense(layers.concat([features, hidden]), outputs, gain=0, name="head")
