"""Gives windows their neighbours' readings, for a score that no agent takes."""

from collections.abc import Mapping, Sequence

from covey.data import Windows
from covey.data.neighbours import series_of, with_neighbours
from covey.job import Job


def among_neighbours(
    job: Job, scored: Mapping[str, Windows], shared: Mapping[str, Sequence[Windows]]
) -> dict[str, Windows]:
    """Both are by device. One that is not in `shared` is silent."""
    if not job.graph.readings:
        return dict(scored)
    series = {name: series_of(parts, job.data) for name, parts in shared.items()}
    shares = job.graph.shares()
    return {
        name: with_neighbours(
            windows,
            [(w, series[x]) for x, w in shares.get(name, {}).items() if x in series],
            job.data,
        )
        for name, windows in scored.items()
    }
