import pytest

from covey.errors import InputError
from covey.wire.messages import Ticket
from covey.wire.token import Token
from edge_agent.settings import read_token

TOKEN = Token("mqtt://127.0.0.1:1883", "pumps", bytes(range(32)), Ticket(b"1", 0, 0), bytes(16))


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
)
def test_a_token_file_reads_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "token").write_bytes(f"{TOKEN.encode()}\xa0\r\n".encode(encoding))

    assert read_token(str(tmp_path / "token")) == TOKEN


def test_a_file_that_holds_no_token_is_refused(tmp_path):
    (tmp_path / "token").write_bytes(bytes(range(256)))

    with pytest.raises(InputError, match="mistyped or cut short"):
        read_token(str(tmp_path / "token"))
