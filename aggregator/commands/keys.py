"""`covey keys` and `covey move`."""

from pathlib import Path

import click

from aggregator.commands.state import state_option
from aggregator.commands.steer import operator, print_reply
from covey.commands.options import json_option, print_json

_PATH = click.Path(path_type=Path)
_root_option = click.option(
    "--root", type=_PATH, metavar="FILE", help="The offline root key, if the fleet has one."
)


@click.group()
def keys() -> None:
    """Show or replace the fleet's keys."""


@keys.command()
@state_option
@json_option
def show(state: Path, as_json: bool) -> None:
    """Show the keys' version, and the devices that have yet to take it."""
    from aggregator.fleet.keys import read_keys
    from aggregator.fleet.roster import Device
    from aggregator.key_file import load_key
    from aggregator.remote import snapshot
    from covey.commands.text import table
    from covey.logs.names import listed
    from covey.wire.envelope import Signer

    with snapshot(state) as records:
        held = read_keys(records, Signer(load_key(state, records)).public)
        devices = records.each("device/", Device)
    behind = sorted(x.name for x in devices if x.keys < held.version and not x.revoked)
    root = held.root.hex() if held.root != held.key else None
    if as_json:
        print_json({"version": held.version, "key": held.key.hex(), "root": root, "behind": behind})
        return
    rows = [
        ("version", str(held.version)),
        ("online key", held.key.hex()),
        ("root key", root or "none: `covey keys rotate --new-root FILE` makes one"),
        ("behind", f"{len(behind):,} device(s): {listed(behind)}" if behind else "no device"),
    ]
    click.echo(table(rows))


@keys.command()
@state_option
@_root_option
@click.option(
    "--new-root",
    type=_PATH,
    metavar="FILE",
    help="Make this the root key, and create it if need be. Keep it off this machine.",
)
@json_option
def rotate(state: Path, root: Path | None, new_root: Path | None, as_json: bool) -> None:
    """Replace the online key and the broker's certificate, over the air.

    A device takes the new keys when it next calls, however long it has been away. Once the fleet
    has a root key, only that can rotate or move it.
    """
    from aggregator import handover

    print_reply(handover.rotate(state, root, new_root, operator()), as_json)


@click.command()
@click.argument("address")
@state_option
@click.option(
    "-o",
    "--out",
    required=True,
    type=_PATH,
    metavar="DIR",
    help="The new state folder, to serve at ADDRESS.",
)
@_root_option
@click.option("--again", is_flag=True, help="It was moved before, but never ran at that address.")
@json_option
def move(
    address: str, state: Path, out: Path, root: Path | None, again: bool, as_json: bool
) -> None:
    """Move the fleet to another machine or address, and send its devices on.

    ADDRESS is HOST:PORT for a broker that Covey runs, or the URL of your own. From then on this
    folder runs no job: keep serving it until the last device has been sent on.

    \b
    Example:
      covey move fleet2.example.com:8883 -o moved-state
    """
    from aggregator import handover
    from aggregator.controls import Reply

    reply = handover.move(state, address, out, root, again, operator())
    flag = " --broker URL" if "://" in address else ""
    way = f"Take {out} there, and run: covey serve --state {out}{flag}"
    print_reply(Reply(f"{reply.text}. {way}", facts=reply.facts | {"state": str(out)}), as_json)
