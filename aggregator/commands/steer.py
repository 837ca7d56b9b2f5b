"""The commands that steer a fleet. The server need not be running."""

import getpass
import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from aggregator.commands.state import state_option
from covey.commands.options import json_option, print_json

if TYPE_CHECKING:
    from aggregator.controls import AnyControl

_NUMBER = click.IntRange(1, 2**53)


def send_and_print(state: Path, control: "AnyControl", as_json: bool) -> None:
    result = request(state, control)
    if as_json:
        print_json({"result": result})
    else:
        click.echo(result)


def request(state: Path, control: "AnyControl") -> str:
    from aggregator.remote import send
    from covey.commands.text import printable

    return printable(send(state, control, f"{printable(_user())}, on the command line").text)


def _user() -> str:
    try:
        return (os.environ.get("SUDO_USER") or getpass.getuser())[:100]
    except (KeyError, OSError):  # A container's user often has no name.
        return f"user {os.getuid()}"


@click.command()
@click.argument("release", type=_NUMBER, required=False)
@state_option
@click.option(
    "--reset-training", is_flag=True, help="Also set the weights, momentum and residuals back."
)
@json_option
def rollback(release: int | None, state: Path, reset_training: bool, as_json: bool) -> None:
    """Put every device back on an earlier release.

    With no RELEASE, it undoes the newest one. Training goes on, but no new release ships until
    `covey unpin`.
    """
    from aggregator.controls import Rollback

    send_and_print(state, Rollback(release, reset_training), as_json)


@click.command()
@click.argument("release", type=_NUMBER, required=False)
@state_option
@json_option
def pin(release: int | None, state: Path, as_json: bool) -> None:
    """Hold every device on one release, by default the live one."""
    from aggregator.controls import Pin

    send_and_print(state, Pin(release), as_json)


@click.command()
@state_option
@json_option
def unpin(state: Path, as_json: bool) -> None:
    """Let new releases ship again, after `covey rollback` or `covey pin`."""
    from aggregator.controls import Unpin

    send_and_print(state, Unpin(), as_json)


@click.command()
@click.argument("release", type=_NUMBER, required=False)
@state_option
@json_option
def approve(release: int | None, state: Path, as_json: bool) -> None:
    """Roll out the release that waits for approval.

    With a RELEASE, it is refused if another one waits.
    """
    from aggregator.controls import Approve

    send_and_print(state, Approve(release), as_json)


@click.command()
@state_option
@json_option
def pause(state: Path, as_json: bool) -> None:
    """Open no new round.

    A round that is open ends as usual, and releases still go out. It lasts across restarts.
    """
    from aggregator.controls import Pause

    send_and_print(state, Pause(), as_json)


@click.command()
@state_option
@json_option
def resume(state: Path, as_json: bool) -> None:
    """Let training go on, after `covey pause`."""
    from aggregator.controls import Resume

    send_and_print(state, Resume(), as_json)


@click.command()
@click.argument("device")
@state_option
@json_option
def revoke(device: str, state: Path, as_json: bool) -> None:
    """Remove a device from the fleet, at once.

    Its id is then free for a replacement. The token that it joined with lets no more devices in.
    """
    from aggregator.controls import Revoke

    send_and_print(state, Revoke(device.encode(errors="replace").decode()), as_json)
