"""Sizes of unknown magnitude, as a histogram with a bin for each power of two.

Such counts add up across devices, and bear noise.
"""

import numpy as np

LOWEST, LOG_BINS = -24, 72
_SURE = 4.0
"""A peak must stand this many deviations of its noise high."""


def log_histogram(sizes: np.ndarray) -> np.ndarray:
    """A row for each size, which sums to 1. Two bins share it, so that its square is kept."""
    sizes = np.nan_to_num(sizes, nan=np.inf).clip(2.0**LOWEST, 2.0 ** (LOWEST + LOG_BINS - 1.001))
    below = np.floor(np.log2(sizes))
    upper, rows = ((sizes / 2**below) ** 2 - 1) / 3, np.zeros((len(sizes), LOG_BINS))
    at = np.arange(len(sizes)), (below - LOWEST).astype(int)
    rows[at], rows[at[0], at[1] + 1] = 1 - upper, upper
    return rows


def typical_size(counts: np.ndarray, noise: float = 0.0) -> float | None:
    """The root mean square of the sizes, less outliers. None if noise hides them; 0 if all are."""
    bins = np.arange(LOG_BINS)
    if noise:
        heights = np.convolve(counts, [1, 2, 1], "same") / 6**0.5
        if heights.max() < _SURE * noise:
            return None
        if heights.argmax() == 0:
            return 0.0
        # Noise in a high bin would outweigh the rest, so only the peak and what is sure count.
        apart = np.abs(bins - heights.argmax())
        kept = counts.clip(0) * ((apart <= 1) | ((apart <= 3) & (counts > _SURE * noise)))
    else:
        ranks = np.cumsum(counts)
        kept = counts * (bins <= np.searchsorted(ranks, 0.5 * ranks[-1]) + 6)
        kept = kept if kept[1:].any() else counts  # A channel may be constant on most devices.
    if not kept[1:].any():
        return 0.0
    return float(np.sqrt(np.average(4.0 ** (bins + LOWEST), weights=kept.clip(0))))
