"""Convolutions read the motion in a window, and a dense layer its level.

Kept apart, the two carry over better to a sensor that is worn or mounted differently.
"""

from covey import layers


def build(x: layers.Tensor, outputs: int, width: int = 32, dropout: float = 0.0) -> layers.Tensor:
    level = layers.mean(x, keep=True)
    motion = x - level
    size = layers.sqrt(layers.mean(motion * motion, keep=True) + 0.05)
    summary = layers.flatten(layers.concat([level, size]))
    summary = layers.relu(layers.dense(summary, 3 * width // 2, gain=1.4, name="level"))

    x = motion / layers.sqrt(size)  # Gentle and violent motion come closer, but stay distinct.
    stride = min(max(x.shape[1] // 32, 1), 8)
    x = layers.relu(layers.conv(x, width, 3 * stride, stride=stride, gain=1.4))
    x = layers.relu(layers.conv(x, 7 * width // 4, 5, stride=2, gain=1.4))
    x = layers.relu(layers.conv(x, 2 * width, 5, gain=1.4))
    features = layers.concat([layers.maximum(x), summary])
    return layers.dense(layers.dropout(features, dropout), outputs, gain=0.5, name="head")
