"""Tells faulty updates from merely unusual ones, so that a sound fleet loses nothing.

While devices have much to learn they pull the same way, and one that pulls against the rest stands
out. Later their updates are nearly at right angles, and direction says little. So each device's
agreement is remembered, weighted by how much there was to agree with. One whose labels contradict
the fleet's shows in another way, whenever it starts: its updates stay long while the others shrink.
"""

from collections.abc import Sequence

import msgspec
import numpy as np

_LONGEST = 4.0
_LEAST_SHARE = 0.25
_LEAST_EVIDENCE = 0.04


class Agreement(msgspec.Struct, array_like=True):
    """How far one device's updates have pointed the way of the others'."""

    own: float = 0.0
    usual: float = 0.0
    """What the median device earned in the same rounds."""
    distrusted: bool = False


def trusted(
    changes: np.ndarray, lengths: np.ndarray, records: Sequence[Agreement], most: int
) -> np.ndarray:
    """A mask that leaves out up to `most` updates. It brings each device's record up to date."""
    products = (changes @ changes.T).astype(np.float64)
    sizes = np.sqrt(np.diag(products)) + 1e-30
    cosines = products / sizes / sizes[:, None]
    np.fill_diagonal(cosines, np.nan)
    agreements = np.nanmedian(cosines, 1) if len(changes) > 2 else np.zeros(len(changes))
    usual = max(0.0, float(np.median(agreements)))
    suspicion = lengths / (_LONGEST * np.median(lengths) + 1e-30)
    for index, record in enumerate(records):
        record.own += usual * float(agreements[index])
        record.usual += usual * usual
        if record.usual >= _LEAST_EVIDENCE:
            suspicion[index] = max(suspicion[index], 1 + _LEAST_SHARE - record.own / record.usual)
    kept = np.ones(len(changes), bool)
    worst = np.argsort(-suspicion, kind="stable")[:most]
    kept[worst] = suspicion[worst] <= 1
    for record, keep in zip(records, kept.tolist(), strict=True):
        record.distrusted = not keep
    return kept
