"""`covey sweep`."""

from typing import Any

import click

from covey.commands.options import print_json
from simulations.commands.options import fleet_options, out_option, with_seed

_SHOWN = 20


@click.command()
@click.option(
    "--try",
    "tries",
    multiple=True,
    metavar="SECTION.KEY=VALUES",
    help="A key's values, as a,b,c or, with --random, as LOW..HIGH. May be repeated.",
)
@click.option("--random", type=int, metavar="N", help="Draw N candidates, in place of the grid.")
@click.option(
    "--folds", default=3, show_default=True, metavar="N", help="Score on each Nth of FLEET in turn."
)
@click.option("--metric", metavar="NAME", help="What to rank by.  [default: accuracy, rmse or f1]")
@out_option("covey-sweep", "Where to write best.toml, and the finished trials.")
@fleet_options
def sweep(
    tries: tuple[str, ...],
    seed: int | None,
    settings: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Search for a job's best settings, with cross-validation over devices.

    Each candidate is rehearsed, and scored on devices that did not train. Run it again to resume.

    \b
    Example:
      covey sweep job.toml logs/ --try optimiser.rate=0.02,0.05 --try model.architecture=cnn,gru
    """
    from covey.commands.text import printable, size, table
    from simulations import api
    from simulations.report.wording import metric_value
    from simulations.studies.space import parse_words

    space, settings = parse_words(tries), with_seed(settings, seed)
    try:
        ranking = api.sweep(space=space, settings=settings, progress=True, **options)
    except KeyboardInterrupt:
        click.echo("\nThe finished trials are kept: the same command resumes.", err=True)
        raise
    for row in ranking.candidates:
        if row.note:
            tried = ", ".join(f"{key}={value}" for key, value in row.settings.items())
            click.echo(printable(f"note: {tried}: {row.note}"), err=True)
    if as_json:
        print_json(ranking)
        return
    metric = ranking.metric
    rows: list[list[object]] = [[*ranking.best, metric, "by fold", "traffic"]]
    for row in ranking.candidates[:_SHOWN]:
        if row.score is not None:
            folds = " ".join(metric_value(metric, each) for each in row.folds)
            score = metric_value(metric, row.score)
            rows.append([*row.settings.values(), score, folds, size(row.bytes)])
    click.echo(f"{table(rows)}\n\nThe best job: {printable(ranking.job)}")
