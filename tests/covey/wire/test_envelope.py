import lzma
import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey import revision
from covey.errors import GarbageError, InputError
from covey.wire.answers import Update
from covey.wire.endpoint import parse_address, parse_url
from covey.wire.envelope import Signer, peek, unseal
from covey.wire.messages import Report, Ticket, Want
from covey.wire.token import Token, decode_token

SIGNER = Signer(b"k" * 32)
TOPIC = "cv/fleet/device/u"
REPORT = Report(7, b"boot", answer=Update(3, 10, 0.5, b"payload"))
TOKEN = Token("mqtt://host:1883", "fleet", b"k" * 32, Ticket(b"serial", 5, 0), b"secret")


def test_a_message_survives_and_no_changed_bit_does():
    sealed = SIGNER.seal(TOPIC, REPORT)
    assert unseal(TOPIC, sealed, SIGNER.public) == REPORT
    for bit in range(8 * len(sealed)):
        changed = (int.from_bytes(sealed) ^ 1 << bit).to_bytes(len(sealed))
        with pytest.raises(GarbageError):
            unseal(TOPIC, changed, SIGNER.public)


@pytest.mark.parametrize("other", ["cv/other/device/u", "cv/fleet/other/u", "cv/fleet/device/d"])
def test_a_signature_binds_the_fleet_the_device_and_the_direction(other):
    with pytest.raises(GarbageError):
        unseal(other, SIGNER.seal(TOPIC, REPORT), SIGNER.public)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from([b"", b"\x9f\x03", b"\x9e\x04", b"\x96\x01"]), st.binary(max_size=200))
def test_any_bytes_are_a_message_or_garbage(start, rest):
    try:
        message = peek(b"\x01" + start + rest + bytes(64))
    except GarbageError:
        return
    assert msgspec.msgpack.encode(peek(SIGNER.seal(TOPIC, message))) == msgspec.msgpack.encode(
        message
    )


def test_fields_that_a_later_version_appends_are_ignored():
    body = msgspec.msgpack.encode([5, 1, b"digest", [0], "new", {"newer": 1}])
    assert peek(b"\x01" + body + bytes(64)) == Want(1, b"digest", (0,))


def test_a_token_survives_wrapping_and_quotes_and_hides_its_secret():
    text = TOKEN.encode()
    assert decode_token(f' "{text[:40]}\r\n  {text[40:]}"\n') == TOKEN
    assert "secret" not in repr(TOKEN)


def test_every_mistyped_token_is_noticed():
    text, chance = TOKEN.encode(), random.Random(0)
    for at in range(len(text) - 1):  # The last character has bits to spare.
        wrong = chance.choice([c for c in "aZ3é" if c != text[at]])
        for typed in (text[:at], text[:at] + text[at + 1 :], text[:at] + wrong + text[at + 1 :]):
            with pytest.raises(InputError, match="mistyped"):
                decode_token(typed)


@pytest.mark.parametrize("claimed", [1000, 2**31])
def test_a_revision_that_is_a_compression_bomb_is_refused(claimed):
    bomb = lzma.compress(
        bytes(20 << 20), lzma.FORMAT_RAW, filters=[{**revision._FILTERS[0], "preset": 0}]
    )
    with pytest.raises(GarbageError):
        revision.unpack_revision(claimed.to_bytes(4) + bomb)


def test_a_url_keeps_its_password_out_of_sight():
    endpoint = parse_url("wss://fleet:p%40ss@[::1]/broker")
    assert (endpoint.url, endpoint.username, endpoint.password) == (
        "wss://[::1]:443/broker",
        "fleet",
        "p@ss",
    )
    assert "p@ss" not in repr(endpoint)


@pytest.mark.parametrize(
    "url", ["host:1883", "http://u:secret@host", "mqtt://", "mqtt://h:x", "mqtt://a..b"]
)
def test_a_bad_url_shows_the_right_form(url):
    with pytest.raises(InputError, match="mqtt://host:1883") as caught:
        parse_url(url)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("address", ["8883", "host", "host:0", "host:99999", "a b:1", "mqtt://h:1"])
def test_a_bad_address_shows_the_right_form(address):
    with pytest.raises(InputError, match="HOST:PORT"):
        parse_address(address, "--listen")
