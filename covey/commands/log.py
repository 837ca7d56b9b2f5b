"""A daemon's log: for a terminal, for a file, or as JSON."""

import datetime
import json
import logging
import os
import sys

import click

from covey.commands.text import printable
from covey.events import Notice
from covey.reactor import Reactor

log = logging.getLogger("covey")


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        line = {
            "time": when.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        return json.dumps(line)


class _Coloured(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = click.style(self.formatTime(record, "%H:%M:%S"), dim=True)
        colour = "yellow" if record.levelno >= logging.WARNING else "green"
        return f"{when} {click.style(f'{record.levelname:7}', fg=colour)} {record.getMessage()}"


def start_logging() -> None:
    """To stderr, in the style that the command's `--log` asks for."""
    handler, context = logging.StreamHandler(sys.stderr), click.get_current_context(silent=True)
    if context and context.meta.get("covey.log") == "json":
        handler.setFormatter(_JsonLines())
    elif sys.stderr.isatty() and not os.environ.get("NO_COLOR"):
        handler.setFormatter(_Coloured())
    else:
        layout = "%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S"
        handler.setFormatter(logging.Formatter(*layout))
    log.addHandler(handler)
    log.setLevel(logging.INFO)


def logging_json() -> bool:
    return any(isinstance(handler.formatter, _JsonLines) for handler in log.handlers)


def log_notice(notice: Notice) -> None:
    log.log(logging.WARNING if notice.warning else logging.INFO, "%s", printable(notice.text))


def follow_clock(reactor: Reactor) -> None:
    """Before a core starts. It then takes a clock that was set as it takes one after a reboot."""
    if step := reactor.follow_clock():
        log.info("the clock was set %s by %s s", "on" if step > 0 else "back", f"{abs(step):,.0f}")
