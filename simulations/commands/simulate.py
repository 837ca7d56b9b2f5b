"""`covey simulate`."""

from pathlib import Path
from typing import Any

import click

from aggregator.commands.notify import mlflow_option
from aggregator.commands.one_device import traffic_line
from covey.commands.options import print_json
from simulations.commands.options import fleet_options, out_option, with_seed


@click.command()
@click.option(
    "--test",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Logs of devices that never train, to score the model on.",
)
@out_option("covey-simulation", "Where to write model.onnx and report.html.")
@click.option(
    "--compare", is_flag=True, help="Also train in the cloud, on each device alone, and async."
)
@click.option(
    "--then",
    multiple=True,
    metavar="STEP",
    help='A command to rehearse once the job is done, such as "apply v2.toml". May be repeated.',
)
@mlflow_option("Log the run, its model and its report")
@fleet_options
def simulate(seed: int | None, settings: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Rehearse a job on logs, in virtual time.

    FLEET has one sub-folder or file for each device. The real aggregator and agents run over a
    virtual network, and the same seed gives the same model.

    \b
    Examples:
      covey simulate job.toml logs/train --test logs/test
      covey simulate job.toml logs/ --devices 1000 --set scenario.link=nb-iot
    """
    from aggregator.monitoring.privacy import privacy_line
    from covey.commands.text import metric_rows, print_notes, table
    from simulations import api
    from simulations.report.wording import comparison_rows, counted, duration, number, step_rows

    report = api.simulate(settings=with_seed(settings, seed), progress=True, **options)
    print_notes(report.notes)
    if as_json:
        print_json(report)
        return
    assert report.mb_per_month is not None and report.seconds is not None
    monthly = f"{number(report.mb_per_month.median)} MB for a typical device"
    rows = [
        ("rounds", f"{report.rounds} on {counted(len(report.devices), 'device')}"),
        ("virtual time", duration(report.seconds)),
        ("scored on", report.scored_on),
        *metric_rows(report.metrics),
        ("traffic", traffic_line(report.traffic)),
        ("a month", f"{monthly}, of which the idle link is {report.idle_mb_per_month:.2g}"),
        *([("privacy", privacy_line(report.privacy))] if report.privacy else []),
        ("model", report.model),
        ("report", report.page),
    ]
    click.echo(table(rows))
    if report.comparison:
        click.echo(f"\n{table(comparison_rows(report))}")
    if report.steps:
        click.echo(f"\n{table(step_rows(report))}")
