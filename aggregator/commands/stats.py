"""`covey stats`."""

import itertools
import math
from pathlib import Path

import click

from aggregator.commands.state import job_option, state_option, text
from aggregator.commands.steer import operator
from covey.commands.options import json_option, print_json

_BAR = 30
_GRACE_SECONDS = 10


@click.command()
@click.argument("channel", type=text)
@state_option
@job_option
@click.option("--tag", type=text, metavar="KEY=VALUE", help="Ask only this cohort.")
@click.option(
    "--quantile",
    "quantiles",
    type=click.FloatRange(0, 1),
    multiple=True,
    default=(0.01, 0.25, 0.5, 0.75, 0.99),
    metavar="SHARE",
    help="Repeat it for several.  [default: 0.01, 0.25, 0.5, 0.75, 0.99]",
)
@click.option("--bins", type=click.IntRange(1, 1000), default=10, show_default=True, metavar="N")
@click.option(
    "--range",
    "span",
    type=float,
    nargs=2,
    metavar="LOW HIGH",
    help="The histogram's range.  [default: all readings]",
)
@click.option(
    "--wait",
    type=click.FloatRange(1, 1e6),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="How long slow devices have to answer.",
)
@json_option
def stats(
    channel: str,
    state: Path,
    job: str | None,
    tag: str | None,
    quantiles: tuple[float, ...],
    bins: int,
    span: tuple[float, float] | None,
    wait: float,
    as_json: bool,
) -> None:
    """Count a channel's readings across the fleet: histogram and quantiles.

    Devices count their readings in groups of ten or more. `covey serve` must be running.

    \b
    Example:
      covey stats temperature --tag city=oslo --range -20 40 --bins 12
    """
    from aggregator.inquiries import StatsQuestion, ask_stats
    from covey.commands.text import printable, table

    question = StatsQuestion(channel, job, tag, quantiles, bins, span, wait)
    spread = ask_stats(state, question, operator(), lambda x: click.echo(printable(x), err=True))
    if as_json:
        print_json(spread)
        return
    rows = [
        ("rows", f"{spread.rows:,} on {spread.devices:,} of {spread.asked:,} devices"),
        ("mean", f"{spread.mean:.6g}"),
        ("std", f"{spread.std:.6g}"),
        *((f"quantile {share}", f"{value:.5g}") for share, value in spread.quantiles.items()),
    ]
    edges = [f"{edge:.5g}" for edge in spread.edges]
    names = [f"{low} to {high}" for low, high in itertools.pairwise(edges)]
    counts = list(zip(names, spread.counts, strict=True))
    if span:
        counts = [(f"under {edges[0]}", spread.below), *counts, (f"from {edges[-1]}", spread.above)]
    most = max(1, *(count for _, count in counts))
    bars = [(name, f"{count:,}", "#" * math.ceil(_BAR * count / most)) for name, count in counts]
    click.echo(f"{table(rows)}\n\n{table(bars)}")
    click.echo("\nA device counts rare readings with their neighbours, so 0 is not always none.")
