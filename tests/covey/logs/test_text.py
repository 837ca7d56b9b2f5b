"""A log's encoding is judged from its start, and its later lines must still read."""

import subprocess
import sys

import pytest
from log_samples import Read, write

WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32")


def labels(tmp_path, content, **data):
    (tmp_path / "log").write_bytes(content)
    return Read(tmp_path / "log", **data).texts("label")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", *WIDE])
@pytest.mark.parametrize("sign", ["°C", "µ"])
def test_one_sign_far_down_an_ascii_log(tmp_path, encoding, sign):
    content = "x,label\n" + "1.5,a\n" * 60_000 + f"2.5,{sign}\n"

    assert labels(tmp_path, content.encode(encoding))[-2:] == ["a", sign]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", *WIDE])
@pytest.mark.parametrize("shift", range(8))
def test_a_sample_that_ends_in_mid_character(tmp_path, encoding, shift):
    content = "x" * (1 + shift) + ",label\n" + "1,a🌡\n" * 2000

    assert labels(tmp_path, content.encode(encoding)) == ["a🌡"] * 2000


@pytest.mark.parametrize("encoding", WIDE)
def test_a_short_log_whose_writer_is_in_mid_character(tmp_path, encoding):
    assert labels(tmp_path, "x,label\n1,é\n2,é\n3".encode(encoding)[:-1])[:2] == ["é", "é"]


@pytest.mark.parametrize("noise", [b"\x81\xf8", b"\xff\xfe", b"\0x\0"])
def test_each_line_has_its_own_encoding(tmp_path, noise):
    content = "x,label\n1,é\n".encode() + noise + b"1,a\n" + "2,ü\n".encode("cp1252")

    assert labels(tmp_path, content + "3,温\n".encode()) == ["é", "a", "ü", "温"]


@pytest.mark.parametrize("encoding", ["gbk", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_stated_encoding_is_for_logs_that_do_not_show_theirs(tmp_path, encoding):
    assert labels(tmp_path, "x,label\n1,温度\n".encode(encoding), encoding="gbk") == ["温度"]


def test_an_ascii_log_does_not_load_the_library(tmp_path):
    script = (
        "import pathlib, sys; from covey.job_file import reading_settings;"
        "from covey.logs.survey import survey;"
        "found = survey(pathlib.Path(sys.argv[1]), reading_settings());"
        "print(found.rows, 'charset_normalizer' in sys.modules)"
    )
    path = write(tmp_path / "log", "x,y", "1,2")

    assert subprocess.check_output([sys.executable, "-c", script, path]).split() == [b"1", b"False"]
