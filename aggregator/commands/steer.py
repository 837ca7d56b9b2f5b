"""`covey rollback`, `pin`, `approve`, `pause` and `revoke`. The server need not be running."""

import getpass
import os
from pathlib import Path

import click

from aggregator.commands.state import state_option
from aggregator.steering.controls import (
    AnyControl,
    Approve,
    Pause,
    Pin,
    Resume,
    Revoke,
    Rollback,
    Unpin,
)
from covey.errors import InputError

_NUMBER = click.IntRange(1, 2**53)


def _send(state: Path, control: AnyControl) -> None:
    click.echo(request(state, control))


def request(state: Path, control: AnyControl) -> str:
    from aggregator.steering.remote import send
    from covey.commands.text import printable

    return printable(send(state, control, f"{printable(_user())}, on the command line"))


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
def rollback(release: int | None, state: Path, reset_training: bool) -> None:
    """Put every device back on an earlier release.

    With no RELEASE, it undoes the newest one. Training goes on, and a later candidate that
    passes the gate will ship; `covey pin` prevents that.
    """
    _send(state, Rollback(release, reset_training))


@click.command()
@click.argument("release", type=_NUMBER, required=False)
@state_option
@click.option("--clear", is_flag=True, help="Let new releases ship again.")
def pin(release: int | None, state: Path, clear: bool) -> None:
    """Hold every device on one release, by default the live one."""
    if clear and release:
        raise InputError("--clear takes no release", "Run `covey pin --clear` by itself.")
    _send(state, Unpin() if clear else Pin(release))


@click.command()
@state_option
def approve(state: Path) -> None:
    """Roll out the release that waits for approval."""
    _send(state, Approve())


@click.command()
@state_option
@click.option("--clear", is_flag=True, help="Let training go on.")
def pause(state: Path, clear: bool) -> None:
    """Open no new round.

    A round that is open ends as usual, and releases still go out. It lasts across restarts.
    """
    _send(state, Resume() if clear else Pause())


@click.command()
@click.argument("device")
@state_option
def revoke(device: str, state: Path) -> None:
    """Remove a device from the fleet, at once.

    Its id is then free for a replacement. The token that it joined with lets no more devices in.
    """
    _send(state, Revoke(device.encode(errors="replace").decode()))
