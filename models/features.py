"""Signal features under a linear head, which ridge regression solves in one round.

`spectrum` and `envelope` suit vibration, and `kernels` buys accuracy with traffic. A `width` adds a
hidden layer beside the head, for gradient rounds to train.
"""

from functools import partial

from covey import layers

_MOST_PAIRS = 100


def build(
    x: layers.Tensor,
    outputs: int,
    bands: int = 8,
    spectrum: int = 0,
    envelope: int = 0,
    kernels: int = 0,
    seed: int = 0,
    width: int = 0,
) -> layers.Tensor:
    _, rows, channels = x.shape
    parts = [layers.statistics(x)]
    if rows > 2:
        if channels > 1:
            parts.append(layers.correlations(x, max(2, _MOST_PAIRS // channels)))
        for front_end, size in (
            (layers.band_powers, bands),
            (layers.spectrum, spectrum),
            (layers.envelope_spectrum, envelope),
            (partial(layers.random_convolutions, seed=seed), kernels),
        ):
            parts += [front_end(x, size)] if size else []
    features = layers.standardise(layers.concat(parts))
    y = layers.dense(features, outputs, gain=0, name="head")
    if not width:
        return y
    hidden = layers.relu(layers.dense(features, width, gain=1.4, name="hidden"))
    return y + layers.dense(hidden, outputs, gain=0, name="correction")
