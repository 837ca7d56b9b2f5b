"""Topics: `cv/FLEET/ADDRESS/LANE`. They travel with each message, so they are short.

A device's address comes from its key, so no text of a user's ever stands in a topic.
"""

import base64
import enum
import hashlib
import re


class Lane(enum.StrEnum):
    """The last part of a topic, which says who speaks on it."""

    JOIN = "j"
    WELCOME = "w"
    UP = "u"
    DOWN = "d"
    SITE = "s"


def _fingerprint(key: bytes, size: int) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(key).digest()[:size]).decode()


def address_of(key: bytes) -> str:
    return _fingerprint(key, 9)


def is_address(text: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9_-]{12}", text) is not None


def fleet_of(key: bytes) -> str:
    """A new fleet's id. It stays when the aggregator's key is replaced."""
    return _fingerprint(key, 6)


def topic(fleet: str, address: str, lane: str) -> str:
    return f"cv/{fleet}/{address}/{lane}"


def site_topic(fleet: str) -> str:
    """On a site's own broker, for all its devices."""
    return topic(fleet, "site", Lane.SITE)


def aggregator_filters(fleet: str) -> tuple[str, ...]:
    return topic(fleet, "+", Lane.JOIN), topic(fleet, "+", Lane.UP)


def parse(name: str) -> tuple[str, str]:
    """A topic's address and lane; both are empty if it is not one of Covey's."""
    parts = name.split("/")
    return (parts[2], parts[3]) if len(parts) == 4 else ("", "")
