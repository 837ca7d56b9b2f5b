"""Convolutions beside fixed signal features, under one head. The default for classes.

A few devices are too few for a network to learn what a correlation or a band's power is, so it
learns their owners' habits instead. Given those features, it has only the rest to find.
"""

from covey import layers

_MOST_PAIRS = 100


def build(x: layers.Tensor, outputs: int, width: int = 32, dropout: float = 0.0) -> layers.Tensor:
    _, rows, channels = x.shape
    signal = [layers.statistics(x) * 0.5]  # Each is scaled to vary by about a half.
    if rows > 2:
        signal.append((layers.band_powers(x) + 4) * 0.25)
        if channels > 1:
            signal.append(layers.correlations(x, max(2, _MOST_PAIRS // channels)) * 2)

    level = layers.mean(x, keep=True)
    motion = x - level
    size = layers.sqrt(layers.mean(motion * motion, keep=True) + 0.05)
    summary = layers.flatten(layers.concat([level, size]))
    summary = layers.relu(layers.dense(summary, 3 * width // 2, gain=1.4, name="level"))

    x = motion / layers.sqrt(size)
    stride = min(max(rows // 32, 1), 8)
    x = layers.relu(layers.conv(x, width, 3 * stride, stride=stride, gain=1.4))
    x = layers.relu(layers.conv(x, 7 * width // 4, 5, stride=2, gain=1.4))
    x = layers.relu(layers.conv(x, 2 * width, 5, gain=1.4))
    features = layers.concat([layers.maximum(x), layers.mean(x), layers.concat(signal), summary])
    return layers.dense(layers.dropout(features, dropout), outputs, gain=0.5, name="head")
