"""Flags and output that several subcommands share."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON document; progress goes to stderr."
)
set_option = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="SECTION.KEY=VALUE",
    help="Override a key of the job file. May be repeated.",
)
log_option = click.option(
    "--log",
    type=click.Choice(["text", "json"]),
    default="text",
    envvar="COVEY_LOG",
    show_envvar=True,
    expose_value=False,
    callback=lambda context, _, style: context.meta.update({"covey.log": style}),
    help="Log lines to read, or one JSON object a line.  [default: text]",
)


def print_json(document: Any) -> None:
    """Print records, dictionaries and lists as JSON. A number that is not finite is null."""
    import msgspec

    text = msgspec.json.format(msgspec.json.encode(document, enc_hook=str)).decode()
    if not text.isascii():  # So that it is safe in any locale, and on any terminal.
        text = re.sub(r"[^\0-~]+", lambda found: json.dumps(found[0])[1:-1], text)
    click.echo(text, color=True)  # There is no escape code to strip, and the search is slow.


def broker_options(command: Callable[..., None]) -> Callable[..., None]:
    """The flags for a broker of the user's own. They arrive as `ca`, `certificate` and `key`."""
    for flag, name, about in (
        ("--broker-key", "key", "That certificate's private key."),
        ("--broker-cert", "certificate", "A client certificate (PEM) for your broker."),
        ("--broker-ca", "ca", "The authority (PEM) that signed your broker's certificate."),
    ):
        kind = click.Path(exists=True, dir_okay=False, path_type=Path)
        command = click.option(flag, name, type=kind, metavar="FILE", help=about)(command)
    return command


def together(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def state_option(default: str, about: str) -> Decorator:
    kind = click.Path(path_type=Path)
    return click.option(
        "--state", type=kind, default=default, show_default=True, metavar="DIR", help=about
    )


def join_option(about: str) -> Decorator:
    return click.option(
        "--join", envvar="COVEY_TOKEN", show_envvar=True, metavar="TOKEN", help=about
    )
