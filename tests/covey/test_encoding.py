import pytest

from covey.encoding import decode_text

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
TEXTS = {
    "ascii": "x\n1\n",
    "short": "°C\n1",
    "even length": "µs\n6\n-2.8e-01\n",
    "symbols": '{"€":-1.6e+00}\n' * 40,
    "one lone sign": "1.5,2.5\n" * 900 + "# in °C\n" + "1.5,2.5\n" * 900,
    "prose": "# „Groß“ ist der Kühler\n",
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("kind", TEXTS)
def test_text_comes_back_as_it_was_written(kind, encoding):
    assert decode_text(TEXTS[kind].encode(encoding)) == TEXTS[kind]


@pytest.mark.parametrize("text", ["", "\0°C,x\n1,2\n", "°C\n1\n" + "\0" * 99, "°C\n\0" * 9])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_stray_nuls_do_not_make_utf16(text, encoding):
    assert decode_text(text.encode(encoding)) == text
