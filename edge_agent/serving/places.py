"""Where live readings come from and where predictions and events go, as the agent's flags say."""

import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult

from covey.errors import InputError
from covey.outputs import check_log
from covey.sources.sound import MOST_CHANNELS, RATES
from covey.wire.endpoint import Access, Endpoint, parse_url, unescaped_password

_TOPIC_URL = re.compile(r"(mqtts?://[^/]*)/(.+)", re.DOTALL)
_FILTER = re.compile(r"(([^+#/]*|\+)/)*([^+#/]*|\+|#)")
USUAL_PCM = "16000:1"
_NO_FLAGS = Access(flag="--sensors")
_MAX_TOPIC_BYTES = 1000
_PREDICTION = re.compile(rb'^\{"time":.*"source":|"release":\d+[,}]')


@dataclass(frozen=True)
class Topic:
    """A topic, or a filter of topics, on a broker."""

    endpoint: Endpoint
    name: str


@dataclass(frozen=True)
class Pipe:
    """A pipe of sound, with the form of its samples if it has no WAV header."""

    path: Path | None
    """None for the standard input."""
    rate: int
    channels: int


@dataclass(frozen=True)
class Places:
    """The agent's `--data`, `--sensors`, `--predictions` and `--events`, checked."""

    logs: Path | None
    sensors: Topic | Pipe | None
    predictions: Topic | Path | None
    events: Topic | Path | SplitResult | None = None
    shares_events: bool = False
    home_assistant: Topic | None = None

    def beside(self, fleet: Endpoint) -> "Places":
        """A topic on the fleet's own broker is reached as that is, unless flags say otherwise."""

        def reached(place: Any) -> Any:
            if not isinstance(place, Topic) or place.endpoint.access:
                return place
            access = replace(fleet.access, client_id=None)  # Two connections can't share one.
            same = place.endpoint.url == fleet.url
            return Topic(replace(place.endpoint, access=access), place.name) if same else place

        return Places(*(reached(getattr(self, each.name)) for each in fields(self)))


def parse_places(
    logs: Path | None,
    sensors: str | None,
    predictions: str | None,
    events: str | None = None,
    pcm: str = USUAL_PCM,
    shares_events: bool = False,
    access: Access = _NO_FLAGS,
    home_assistant: str | None = None,
) -> Places:
    places: list[Any] = [
        parse_sensors(sensors, pcm) if sensors else None,
        _sink(predictions, "predictions", logs) if predictions else None,
        _events(events, logs) if events else None,
        _discovery(home_assistant) if home_assistant else None,
    ]
    topics = {i: each for i, each in enumerate(places) if isinstance(each, Topic)}
    mixed = any(each.endpoint.secure for each in topics.values())  # Then TLS files have a use.
    for i, each in topics.items():
        own = access.as_suits(each.endpoint) if mixed else access
        places[i] = Topic(replace(each.endpoint, access=own), each.name)
    return Places(logs, places[0], places[1], places[2], shares_events, places[3])


def parse_sensors(sensors: str, pcm: str = USUAL_PCM) -> Topic | Pipe:
    if sensors != "-" and ("://" in sensors or not Path(sensors).is_fifo()):
        return _topic(sensors, "--sensors", "sensors/#")
    form = re.fullmatch(r"(\d{3,6})(?::(\d\d?))?", pcm.strip())
    if not form or int(form[1]) not in RATES or not 0 < int(form[2] or 1) <= MOST_CHANNELS:
        raise InputError("--pcm is not a rate and a number of channels", "Write it like 48000:2.")
    return Pipe(None if sensors == "-" else Path(sensors), int(form[1]), int(form[2] or 1))


def _sink(place: str, what: str, logs: Path | None) -> Topic | Path:
    if "://" not in place:
        return _file(Path(place), what, logs)
    sink = _topic(place, f"--{what}", what)
    if "+" in sink.name or "#" in sink.name:
        raise InputError(
            f'--{what} can\'t publish to "{sink.name}"', "Name one topic, with no + or #."
        )
    return sink


def _events(place: str, logs: Path | None) -> Topic | Path | SplitResult:
    if not place.lower().startswith(("http://", "https://")):
        return _sink(place, "events", logs)
    from covey.webhook import parse_http_url  # Few agents need HTTP.

    return parse_http_url(place, "--events")


def _discovery(url: str) -> Topic:
    """Its topic is Home Assistant's discovery prefix."""
    bare = re.fullmatch(r"(mqtts?://[^/]*)/?", url.strip())
    prefix = _topic(f"{bare[1]}/homeassistant" if bare else url, "--home-assistant", "")
    if "+" in prefix.name or "#" in prefix.name:
        raise InputError("--home-assistant has a + or a # in its prefix", "Leave that out.")
    return prefix


def _topic(url: str, flag: str, example: str) -> Topic:
    """The topic is taken as it is written: to a URL parser, its # would start a fragment."""
    match = _TOPIC_URL.fullmatch(url.strip())
    name = match[2] if match else ""
    sound = name.isprintable() and len(name.encode()) <= _MAX_TOPIC_BYTES
    if not (match and sound and _FILTER.fullmatch(name)):
        raise InputError(
            f"{flag} is not a broker's URL followed by a topic",
            f"Write it like mqtt://localhost:1883/{example}. The schemes are mqtt and mqtts."
            + " For sound, name a pipe that exists, or -." * (flag == "--sensors"),
        )
    # A topic may hold an @. Before one, a login with no host is a password that holds a /.
    if "@" in name and re.fullmatch(r"[^@\[]*://[^@\[]*:(?!\d+$)[^@]*", match[1]):
        raise unescaped_password()
    return Topic(parse_url(match[1]), name)


def _file(path: Path, what: str, logs: Path | None) -> Path:
    if logs and path.resolve().is_relative_to(logs.resolve()):
        raise InputError(
            f"--{what} {path} is among the logs, so it would be read as one",
            f"Put it outside {logs}.",
        )
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(
            f"--{what} {path} is not a file in a folder that exists",
            f"Name a file such as {what}.jsonl, or a topic: mqtt://localhost:1883/{what}.",
        )
    for each in (path, path.with_name(f"{path.name}.1")):
        check_predictions_file(each, what)
    return path


def check_predictions_file(path: Path, what: str = "predictions") -> None:
    """Raises `InputError` if it holds anything else. /dev/stdout may lead to any log."""
    if not path.absolute().is_relative_to("/dev"):
        check_log(path, _PREDICTION, what, f"--{what}")
