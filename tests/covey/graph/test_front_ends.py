"""Each front end, in onnxruntime, against SciPy or NumPy."""

import numpy as np
import pytest
from plans import compiled, run_model
from scipy import fft, signal, stats

from covey import layers
from covey.errors import InputError
from covey.graph.export import export_graph, export_header
from covey.graph.front_ends import FLOOR, PRIME
from covey.graph.parameters import fresh_names
from covey.graph.tensor import BATCH, placeholder

SHAPES = [(128, 6), (37, 2), (2048, 1)]
every_shape = pytest.mark.parametrize("shape", SHAPES)


def windows(shape):
    noise = np.random.default_rng(0).gamma(2, 0.5, (3, *shape))
    return np.float32(noise + np.sin(np.arange(shape[0]) * 0.3)[:, None] + noise[:, :, :1])


def graph(front_end, shape, *arguments):
    with fresh_names():
        y = front_end(x := placeholder("windows", [BATCH, *shape]), *arguments)
    model = export_header([y])[0]
    model.graph.CopyFrom(export_graph("front", [x], {"y": y}))
    return model.SerializeToString()


def check(front_end, x, expected, *arguments, atol=2e-4):
    [found] = run_model(graph(front_end, x.shape[1:], *arguments), x)
    np.testing.assert_allclose(found, np.reshape(expected, (len(x), -1)), atol=atol)


def power(x, frame):
    """[window, channel, frequency], without the frequency 0."""
    both = signal.welch(np.float64(x), nperseg=frame, return_onesided=False, axis=1)[1]
    return both[:, 1 : frame // 2 + 1].transpose(0, 2, 1)


@every_shape
def test_statistics(shape):
    x = np.float64(raw := windows(shape))
    steps, rows = np.diff(x, axis=1), shape[0]
    expected = [
        x.mean(1),
        *(fft.dct(x, axis=1)[:, 1:3] / rows).transpose(1, 0, 2),
        np.log(x.std(1)),
        stats.skew(x, 1),
        np.log(stats.kurtosis(x, 1, fisher=False) + 0.1),
        np.log(steps.std(1)),
        stats.skew(steps, 1),
        *np.quantile(x, [0.05, 0.5, 0.95], 1, method="nearest"),
    ]
    check(layers.statistics, raw, np.stack(expected, 1))


@pytest.mark.parametrize("reach", [1, 5])
def test_correlations(reach):
    x = windows((128, 6))
    pairs = [(a, b) for a in range(6) for b in range(6) if a < b <= a + reach]
    z, steps = stats.zscore(x, 1), stats.zscore(np.diff(x, axis=1), 1)
    together = [[np.corrcoef(each.T)[a, b] for a, b in pairs] for each in x]
    leading = [((z[:, 1:, a] + z[:, :-1, a]) / 2 * steps[:, :, b]).mean(1) for a, b in pairs]
    check(layers.correlations, x, np.c_[together, np.transpose(leading)], reach)


@pytest.mark.parametrize(
    ("shape", "starts"),
    [
        ((128, 6), [0, 1, 2, 4, 7, 13, 22, 38]),
        ((8, 1), [0, 1, 2, 3]),
        ((2048, 1), [0, 1, 3, 7, 15, 31, 63, 127]),
    ],
)
def test_band_powers(shape, starts):
    x = windows(shape)
    bands = np.add.reduceat(power(x, min(shape[0], 512)), starts, axis=2)
    check(layers.band_powers, x, np.log(bands + FLOOR), 8, atol=1e-3)


@every_shape
def test_spectrum(shape):
    x = windows(shape)
    found = power(x, min(shape[0], 64))
    check(layers.spectrum, x, np.log(np.add.reduceat(found, range(0, found.shape[2], 2), 2)), 16)


def test_envelope_spectrum_finds_how_often_a_bearing_is_struck():
    times = np.arange(2048)
    struck = np.exp(-(times % 128) / 20) * np.sin(times * 2.0)
    x = windows((2048, 1)) * np.float32(0.01) + np.float32(struck)[:, None]
    envelope = np.abs(np.diff(np.float64(x), axis=1))[:, 7:].reshape(3, 255, 8, 1).mean(2)
    expected = np.log(power(envelope / envelope.mean(1, keepdims=True), 64) + FLOOR)

    check(layers.envelope_spectrum, x, expected, 32, atol=5e-3)
    assert (expected.argmax(2) + 1 == 64 * 8 // 128).all()


def test_random_convolutions():
    x, count = windows((128, 6)), 5
    places = [n + 4 * 1_000_003 for n in range(4 * count * 6 * 11)]
    states = [n * 48_271 % PRIME for n in places]
    for _ in range(2):
        states = [(state**2 + n) % PRIME for state, n in zip(states, places, strict=True)]
    drawn = np.reshape(states, (4, count, 6, 11)) * 2 / PRIME - 1
    assert stats.kstest(drawn.ravel(), "uniform", (-1, 2)).pvalue > 0.01
    bank = signal.detrend(drawn[..., :9], type="constant") * drawn[..., 9:10] ** 4
    bank /= np.linalg.norm(bank, axis=(2, 3), keepdims=True)
    inputs, expected = stats.zscore(x, 1) * np.sqrt(x.std(1, keepdims=True)), []
    for kernels, levels, dilation in zip(bank, drawn[:, :, 0, 10], (1, 2, 4, 8), strict=True):
        wide = np.zeros((count, 8 * dilation + 1, 6))
        wide[:, ::dilation] = kernels.transpose(0, 2, 1)
        y = np.array([[signal.correlate(a, b, "valid")[:, 0] for b in wide] for a in inputs])
        y = y[..., :: min(dilation, 2)]
        expected += [(y > levels[:, None]).mean(2), np.log((y.clip(0) ** 2).mean(2) + FLOOR)]

    check(layers.random_convolutions, x, np.hstack(expected), 4 * count, 3)


@pytest.mark.parametrize("front_end", [layers.spectrum, layers.random_convolutions])
def test_big_constants_are_not_in_the_graph(front_end):
    assert (
        len(graph(front_end, (4096, 6), 1000)) < 1.02 * len(graph(front_end, (4096, 6), 8)) < 8000
    )


def test_a_front_end_above_trained_layers_trains_or_says_why_not(tmp_path):
    def architecture(name):
        (path := tmp_path / f"{name}.py").write_text(
            "from covey.layers import *\n"
            f"def build(x, outputs): return dense({name}(conv(x, 2)), outputs)"
        )
        return path

    assert compiled(architecture("band_powers"))[0].tensors[0].name == "conv1.weight"
    with pytest.raises(InputError, match="quantiles have no gradient"):
        compiled(architecture("statistics"))
