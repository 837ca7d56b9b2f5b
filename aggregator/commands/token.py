"""`covey token`."""

import re
from pathlib import Path

import click

from aggregator.commands.state import state_option
from covey.commands.options import json_option, print_json
from covey.errors import InputError

DEFAULT_LIFETIME = "7d"
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_lifetime(text: str) -> float:
    if text == "never":
        return 0
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhd]?)", text.strip().lower())
    if match is None or not float(match[1]):
        raise InputError(
            f'--expires "{text}" is not a duration', "Write 90s, 30m, 12h, 7d or never."
        )
    return float(match[1]) * _SECONDS[match[2]]


@click.command()
@state_option
@click.option(
    "--expires",
    default=DEFAULT_LIFETIME,
    show_default=True,
    metavar="DURATION",
    help="How long it lets devices join: 30m, 12h, 7d or never.",
)
@click.option(
    "--uses",
    type=click.IntRange(1, 10**9),
    metavar="N",
    help="How many devices it lets join.  [default: any number]",
)
@click.option("--gateway", is_flag=True, help="For `covey gateway`, which speaks for a whole site.")
@json_option
def token(state: Path, expires: str, uses: int | None, gateway: bool, as_json: bool) -> None:
    """Print a join token for `covey agent --join`.

    Keep it secret: whoever has it can add a device. A device that has joined stays in the fleet
    after its token expires.
    """
    from aggregator.remote import snapshot
    from aggregator.tokens import mint

    lifetime = parse_lifetime(expires)
    with snapshot(state) as records:
        minted = mint(state, records, lifetime, uses or 0, gateway).encode()
    if as_json:
        print_json({"token": minted})
    else:
        click.echo(minted)
