"""Flags and output that several subcommands share."""

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from covey.errors import InputError

if TYPE_CHECKING:
    from covey.wire.endpoint import Access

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


_PEM = click.Path(exists=True, dir_okay=False, path_type=Path)
_ACCESS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "ca": ("FILE", "The authority (PEM) that signed your broker's certificate.", {"type": _PEM}),
    "cert": ("FILE", "A client certificate (PEM) for your broker.", {"type": _PEM}),
    "key": ("FILE", "That certificate's private key.", {"type": _PEM}),
    "alpn": ("NAME", "The protocol to name in TLS, as a broker on port 443 may need.", {}),
    "client-id": ("ID", "The MQTT client id.  [default: a random one]", {}),
    "header": ("'NAME: VALUE'", "A WebSocket header. May be repeated.", {"multiple": True}),
    "proxy": ("URL", "Connect through this proxy: http://[USER:PASSWORD@]HOST:PORT.", {}),
}
_SECRET = "header", "proxy"


def access_options(name: str, about: str = "", less: tuple[str, ...] = ()) -> Decorator:
    """`--NAME-ca` and the like, for a broker of the user's own. They arrive as `NAME_access`."""
    flag, parts = f"--{name}", [part for part in _ACCESS if part not in less]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def gather(**given: Any) -> None:
            values = {part: given.pop(f"{name}_{part}".replace("-", "_")) for part in parts}
            command(**given, **{f"{name}_access": _access(flag, values)})

        for part in reversed(parts):
            metavar, text, kind = _ACCESS[part]
            if part in _SECRET:  # So that it need not be in the list of processes.
                kind = {**kind, "envvar": f"COVEY_{name}_{part}".upper(), "type": _Lines()}
            text = f"As --broker-{part}, for {about}." if about else text
            click.option(f"{flag}-{part}", metavar=metavar, help=text, show_envvar=True, **kind)(
                gather
            )
        return gather

    return decorate


class _Lines(click.types.StringParamType):
    envvar_list_splitter = "\n"


def _access(flag: str, values: dict[str, Any]) -> "Access":
    from covey.wire.endpoint import Access, parse_header, parse_proxy

    for part in ("alpn", "client-id"):
        if not re.fullmatch(r"[ -~]{0,255}", values.get(part) or ""):
            raise InputError(f"{flag}-{part} can't be used", "Give up to 255 ASCII characters.")
    return Access(
        values["ca"],
        values["cert"],
        values["key"],
        values["alpn"] or None,
        values.get("client-id") or None,
        tuple(parse_header(each, f"{flag}-header") for each in values.get("header", ())),
        parse_proxy(values["proxy"], f"{flag}-proxy") if values.get("proxy") else None,
        flag,
    )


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
