"""`covey token`."""

import contextlib
import os
import re
import stat
import sys
import time
from pathlib import Path

import click
from click.core import ParameterSource

from aggregator.commands.state import state_option
from aggregator.commands.steer import operator, send_and_print
from aggregator.token_terms import DEFAULT_LIFETIME, DEFAULT_USES
from covey.commands.options import json_option, print_json
from covey.errors import InputError

_MOST_NAMES = 5


def _parse_uses(text: str) -> int:
    if text == "any":
        return 0
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text.strip()):
        raise InputError(f'--uses "{text}" is not a number of devices', "Write 1 or more, or any.")
    return int(text)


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
    default=str(DEFAULT_USES),
    show_default=True,
    metavar="N",
    help="How many devices it lets join, or any.",
)
@click.option("--gateway", is_flag=True, help="For `covey gateway`, which speaks for a whole site.")
@click.option(
    "--worker",
    is_flag=True,
    help="For a `covey gateway` that is an intake worker: new devices are shared among those.",
)
@click.option("--list", "listing", is_flag=True, help="List the tokens, and who joined with each.")
@click.option(
    "--cancel",
    metavar="ID|TOKEN|all",
    help="Let no more devices in with a token. Those that have joined stay.",
)
@click.option("--console", is_flag=True, help="Print a link that signs in to the console.")
@click.option(
    "--viewer",
    is_flag=True,
    help="Print a token that only reads the console and its API; with --console, its link.",
)
@json_option
def token(
    state: Path,
    expires: str,
    uses: str,
    gateway: bool,
    worker: bool,
    listing: bool,
    cancel: str | None,
    console: bool,
    viewer: bool,
    as_json: bool,
) -> None:
    """Print a join token for `covey agent --join`, or list or cancel them.

    Keep it secret: whoever has it can add a device. A device that has joined stays in the fleet
    after its token expires.
    """
    source = click.get_current_context().get_parameter_source
    terms = "expires", "uses", "gateway", "worker"
    making = any(source(name) != ParameterSource.DEFAULT for name in terms)
    if making + listing + (cancel is not None) + (console or viewer) > 1:
        raise InputError(
            "--list, --cancel, --console and --viewer make no join token",
            "Give each of them by itself.",
        )
    if listing:
        _list(state, as_json)
    elif cancel is not None:
        _cancel(state, cancel, as_json)
    elif console:
        _sign_in(state, viewer, as_json)
    elif viewer:
        _viewer(state, as_json)
    else:
        _issue(state, expires, _parse_uses(uses), gateway, worker, as_json)


def _issue(
    state: Path, expires: str, uses: int, gateway: bool, worker: bool, as_json: bool
) -> None:
    from aggregator.tokens import TokenTerms, issue_token

    issued = issue_token(state, TokenTerms(expires, uses, gateway, worker), operator())
    _print("token", issued.token, as_json, id=issued.id)
    if sys.stderr.isatty() and not as_json:  # A script may read both streams as one.
        click.echo(issued.result, err=True)


def _list(state: Path, as_json: bool) -> None:
    from aggregator.monitoring.tokens import read_tokens
    from aggregator.remote import snapshot
    from covey.commands.text import table

    with snapshot(state) as records:
        tokens = read_tokens(records, time.time())
    if as_json:
        print_json({"tokens": tokens})
        return
    rows = [
        (
            each.id,
            each.state,
            "workers" if each.worker else "gateways" if each.gateway else "devices",
            f"{each.used} of {'?' if each.limits_unknown else each.uses or 'any'}",
            "?" if each.limits_unknown else each.expires or "never",
            ", ".join(each.devices[:_MOST_NAMES]) + ", …" * (len(each.devices) > _MOST_NAMES),
        )
        for each in tokens
    ]
    header = "ID", "STATE", "FOR", "USED", "EXPIRES", "JOINED"
    click.echo(table([header, *rows]) if rows else "No token is on record.")


def _cancel(state: Path, text: str, as_json: bool) -> None:
    from aggregator.controls import Cancel
    from aggregator.fleet.roster import FleetState
    from aggregator.remote import snapshot
    from covey.wire.token import decode_token

    if "covey1_" in text:
        with snapshot(state) as records:
            if (given := decode_token(text)).fleet != records.need("fleet", FleetState).id:
                raise InputError("that token is another fleet's", "Check --state.")
        control = Cancel(given.ticket.serial.hex(), unlisted=True)
    else:
        try:
            control = Cancel(text.strip().lower())
        except ValueError:
            raise InputError(
                "--cancel takes a token's id, the token itself, or all",
                "`covey token --list` shows the ids.",
            ) from None
    send_and_print(state, control, as_json)


def _sign_in(state: Path, viewer: bool, as_json: bool) -> None:
    from aggregator.console.process import signed_in
    from aggregator.remote import snapshot

    with snapshot(state) as records:
        url = records.get("console", str)
    if not url:
        raise InputError("this fleet's console is off", "Start it with --console HOST:PORT.")
    _print("link", signed_in(url, state, viewer=viewer), as_json)


def _viewer(state: Path, as_json: bool) -> None:
    from aggregator.console.process import read_token, viewer_token
    from aggregator.remote import snapshot

    with snapshot(state):  # Or a token would be made in a folder that holds no fleet.
        _print("token", viewer_token(read_token(state)), as_json)


def _print(name: str, secret: str, as_json: bool, **more: str) -> None:
    with contextlib.suppress(OSError):
        if stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode):  # `covey token > FILE`
            os.fchmod(sys.stdout.fileno(), 0o600)
    if as_json:
        print_json({name: secret, **more})
    else:
        click.echo(secret)
