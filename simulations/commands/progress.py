"""The two slow parts of `covey demo`, each run under a progress bar."""

from contextlib import closing
from pathlib import Path

from aggregator.monitoring.status import Status
from covey.commands.text import size
from covey.data import Dataset
from covey.job import Job
from simulations.demo.baselines import train_each
from simulations.demo.processes import run_fleet
from simulations.progress import progress_bar


def show_fleet(job: Job, out: Path, broker: str | None, settings: tuple[str, ...]) -> None:
    """Runs the fleet's processes until the job is done."""
    with progress_bar("round", job.train.rounds) as bar:

        def show(status: Status) -> None:
            sent = size(status.traffic.up + status.traffic.down)
            loss, release = status.train_loss or 0, status.release or "-"
            learning = f"loss {loss:.3f}, release {release}, {sent} sent"
            bar.update(status.round, learning if status.round else f"{len(status.devices)} joined")

        run_fleet(out, broker, settings, show, lambda link: bar.say(f"Console: {link}"))


def show_baselines(job: Job, fleet: Path, wearers: list[Path], test: Dataset) -> dict[str, float]:
    """The mean accuracy of the wearers alone, and the accuracy of their pooled data."""
    scores: dict[Path, float] = {}
    sources = {fleet: len(wearers), **dict.fromkeys(wearers, 1)}
    with (
        progress_bar("baseline", len(sources)) as bar,
        closing(train_each(job, sources, test)) as results,
    ):
        for logs, accuracy in results:
            scores[logs] = accuracy
            name = f"{logs.name} alone" if logs in wearers else "all data pooled"
            bar.update(len(scores), f"{name}: {accuracy:.1%}")
    return {"alone": sum(scores[each] for each in wearers) / len(wearers), "pooled": scores[fleet]}
