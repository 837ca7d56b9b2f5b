"""`covey stats`."""

import itertools
import math
import os
import time
from pathlib import Path

import click

from aggregator.commands.state import job_option, state_option, text
from aggregator.commands.steer import request
from covey.commands.options import json_option, print_json
from covey.errors import CoveyError, InputError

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
    import msgspec

    from aggregator.controls import Stats
    from aggregator.fleet.job_list import records_of
    from aggregator.jobs.stats import StatsResult
    from aggregator.remote import snapshot
    from covey.commands.text import printable, table
    from covey.state.lock import in_use

    if (span and not -1e38 < span[0] < span[1] < 1e38) or math.isnan(sum(quantiles, wait)):
        raise InputError("--range, --quantile or --wait can't be used", "Write --range 0 100.")
    if tag is not None and not all(tag.partition("=")):
        raise InputError(f'--tag "{tag}" is not KEY=VALUE', "Write it like --tag city=oslo.")
    with snapshot(state):
        if not in_use(state):
            raise InputError("the aggregator is not running", "Start it with `covey serve`.")
    question = Stats(
        f"{time.time_ns()}-{os.getpid()}",
        channel,
        tag,
        quantiles,
        bins,
        span,
        wait,
        job=job,
    )
    click.echo(printable(request(state, question).text), err=True)
    give_up, result = time.monotonic() + wait + _GRACE_SECONDS, None
    while result is None and time.monotonic() < give_up:
        time.sleep(0.2)
        with snapshot(state) as records:
            result = records_of(records, job).get(f"stats/{question.id}", StatsResult)
    if result is None or (spread := result.spread) is None:
        raise CoveyError("no device answered", "Raise --wait; `covey status` may say why.")
    if as_json:
        whole = msgspec.structs.asdict(result) | msgspec.structs.asdict(spread)
        print_json({key: value for key, value in whole.items() if key != "spread"})
        return
    rows = [
        ("rows", f"{spread.rows:,} on {result.devices:,} of {result.asked:,} devices"),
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
