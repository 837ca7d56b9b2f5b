"""`covey backup` and `covey restore`."""

from pathlib import Path

import click

from aggregator.commands.state import state_option
from aggregator.commands.steer import print_reply
from covey.commands.options import json_option


@click.command()
@state_option
@click.option(
    "-o",
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The backup.",
)
@json_option
def backup(state: Path, out: Path, as_json: bool) -> None:
    """Copy an aggregator's or a gateway's state into one file, even while it runs.

    The file holds the fleet's keys, so keep it as you would a password.
    """
    from aggregator.backup import back_up
    from aggregator.controls import Reply

    back_up(state, out)
    facts = {"file": str(out), "bytes": out.stat().st_size}
    print_reply(Reply(f"wrote {out}. It holds the fleet's keys", facts=facts), as_json)


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@state_option
@json_option
def restore(file: Path, state: Path, as_json: bool) -> None:
    """Make a state folder from a backup.

    The folder must be new, or damaged beyond its own recovery. One that has lost only its key gets
    only that. Stop the original before you serve it. An unfinished job with epsilon is paused.
    """
    from aggregator import backup
    from aggregator.controls import Reply
    from covey.logs.names import listed

    done = backup.restore(file, state)
    text = f"restored {state}. Stop the original, and start `covey serve` or `covey gateway` on it"
    if done.only_the_key:
        text = f"put back the key of {state}, whose records are whole and stay as they are"
    if paused := list(done.paused):
        text += (
            f". Training of {listed(paused)} is paused, as it would spend again any epsilon that "
            "was spent after the backup. If none was, run `covey resume`"
        )
    print_reply(Reply(text, facts={"state": str(state), "paused": paused}), as_json)
