"""`covey audit`."""

from pathlib import Path

import click

from aggregator.commands.state import state_option
from covey.commands.options import json_option, print_json


@click.command()
@state_option
@click.option("--job", metavar="NAME", help="Only what concerns this job.")
@json_option
def audit(state: Path, job: str | None, as_json: bool) -> None:
    """List who steered the fleet, and what came of it.

    It has each request, from here or the console; each change of a job, with its old and new
    values; and each revision or retraining that a job began by itself.
    """
    from aggregator.audit import read_audit
    from aggregator.remote import snapshot
    from covey.commands.text import table

    with snapshot(state) as records:
        entries = [each for each in read_audit(records) if job in (None, each.job)]
    if as_json:
        print_json({"audit": entries})
    elif entries:
        rows = [
            (e.time, e.by, e.job or "-", e.operation, "refused: " * e.refused + e.result)
            for e in entries
        ]
        click.echo(table([("TIME", "BY", "JOB", "OPERATION", "RESULT"), *rows]))
    else:
        click.echo("Nobody has steered this fleet yet.")
