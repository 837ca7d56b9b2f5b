"""`covey audit`."""

from pathlib import Path

import click

from aggregator.commands.state import state_option
from covey.commands.options import json_option, print_json


@click.command()
@state_option
@json_option
def audit(state: Path, as_json: bool) -> None:
    """List who steered the fleet, and what came of it.

    It has each approval, rollback, pin, pause, revocation, token and query, from here or the
    console, and each change of the job, with its old and new values.
    """
    from aggregator.audit import read_audit
    from aggregator.remote import snapshot
    from covey.commands.text import table

    with snapshot(state) as records:
        entries = read_audit(records)
    if as_json:
        print_json({"audit": entries})
    elif entries:
        rows = [(e.time, e.by, e.operation, "refused: " * e.refused + e.result) for e in entries]
        click.echo(table([("TIME", "BY", "OPERATION", "RESULT"), *rows]))
    else:
        click.echo("Nobody has steered this fleet yet.")
