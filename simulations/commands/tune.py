"""`covey tune`."""

from pathlib import Path
from typing import Any

import click

from covey.commands.options import print_json
from simulations.commands.options import fleet_options, with_seed


@click.command()
@click.option(
    "-o",
    "--out",
    type=click.Path(path_type=Path, dir_okay=False),
    default="tuned.toml",
    show_default=True,
    metavar="JOB",
    help="Where to write the best job.",
)
@click.option(
    "--minutes",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=10,
    show_default=True,
    metavar="N",
    help="The time limit.",
)
@click.option("--metric", metavar="NAME", help="What to rank by.  [default: accuracy, rmse or f1]")
@fleet_options
def tune(seed: int | None, settings: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Find a good window, front end and model for a job, and write the best job.

    Each is rehearsed, and scored on devices that did not train. Keep test devices out of FLEET.

    \b
    Example:
      covey tune job.toml logs/ -o tuned.toml --minutes 5
    """
    from covey.commands.text import print_notes, printable, size, table
    from simulations import api
    from simulations.report.wording import metric_value
    from simulations.studies.tune import describe

    result = api.tune(settings=with_seed(settings, seed), progress=True, **options)
    notes = [f"{describe(each.settings)}: {each.note}" for each in result.trials if each.note]
    print_notes(notes + ["it ran out of time; --minutes allows more"] * result.out_of_time)
    if as_json:
        print_json(result)
        return
    rows: list[list[object]] = [["", result.metric, "traffic", "device CPU", "device memory"]]
    for each in result.trials:
        if each.score is not None:
            costs = size(each.bytes), f"{each.device_seconds:.2f} s", size(each.memory_bytes)
            rows.append([describe(each.settings), metric_value(result.metric, each.score), *costs])
    click.echo(f"{table(rows)}\n\nThe best job: {printable(result.job)}")
