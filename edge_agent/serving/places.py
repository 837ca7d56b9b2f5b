"""Where live readings come from and where predictions go, as the agent's flags say."""

import re
from dataclasses import dataclass
from pathlib import Path

from covey.errors import InputError
from covey.outputs import check_log
from covey.wire.endpoint import Endpoint, parse_url

_TOPIC_URL = re.compile(r"(mqtts?://[^/]*)/(.+)", re.DOTALL)
_FILTER = re.compile(r"(([^+#/]*|\+)/)*([^+#/]*|\+|#)")
_MAX_TOPIC_BYTES = 1000
_PREDICTION = re.compile(rb'^\{"time":.*"source":|"release":\d+[,}]')


@dataclass(frozen=True)
class Topic:
    """A topic, or a filter of topics, on a broker."""

    endpoint: Endpoint
    name: str


@dataclass(frozen=True)
class Places:
    """The agent's `--data`, `--sensors` and `--predictions`, checked."""

    logs: Path | None
    sensors: Topic | None
    predictions: Topic | Path | None


def parse_places(logs: Path | None, sensors: str | None, predictions: str | None) -> Places:
    source = _topic(sensors, "--sensors", "sensors/#") if sensors else None
    if not predictions:
        return Places(logs, source, None)
    if "://" not in predictions:
        return Places(logs, source, _file(Path(predictions), logs))
    sink = _topic(predictions, "--predictions", "predictions")
    if "+" in sink.name or "#" in sink.name:
        raise InputError(
            f'--predictions can\'t publish to "{sink.name}"', "Name one topic, with no + or #."
        )
    return Places(logs, source, sink)


def _topic(url: str, flag: str, example: str) -> Topic:
    """The topic is taken as it is written: to a URL parser, its # would start a fragment."""
    match = _TOPIC_URL.fullmatch(url.strip())
    name = match[2] if match else ""
    sound = name.isprintable() and len(name.encode()) <= _MAX_TOPIC_BYTES
    if not (match and sound and _FILTER.fullmatch(name)):
        raise InputError(
            f"{flag} is not a broker's URL followed by a topic",
            f"Write it like mqtt://localhost:1883/{example}. The schemes are mqtt and mqtts.",
        )
    return Topic(parse_url(match[1]), name)


def _file(path: Path, logs: Path | None) -> Path:
    if logs and path.resolve().is_relative_to(logs.resolve()):
        raise InputError(
            f"--predictions {path} is among the logs, so it would be read as one",
            f"Put it outside {logs}.",
        )
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(
            f"--predictions {path} is not a file in a folder that exists",
            "Name a file such as predictions.jsonl, or a topic: mqtt://localhost:1883/predictions.",
        )
    for each in (path, path.with_name(f"{path.name}.1")):
        check_predictions_file(each)
    return path


def check_predictions_file(path: Path) -> None:
    """Raises `InputError` if it holds anything else. /dev/stdout may lead to any log."""
    if not path.absolute().is_relative_to("/dev"):
        check_log(path, _PREDICTION, "predictions", "--predictions")
