"""A job file reads the same however an editor, a web page or Windows saved it."""

import unicodedata

import pytest

from covey.errors import InputError
from covey.job_file import load_job

CLEAN = 'name = "Kühler"\n\n[data]\nchannels = ["a\xa0b"]\n\n[model]\ntask = "anomaly"\n'
SAVED_AS = {
    **{
        code: CLEAN.encode(code)
        for code in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
    },
    "names its logs' encoding": CLEAN.replace("[data]", '[data]\nencoding = "gbk"').encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "accents apart": unicodedata.normalize("NFD", CLEAN).encode(),
    "code fence": f"```toml\n{CLEAN}```\n".encode(),
    "no-break spaces": CLEAN.replace(" ", "\xa0").encode(),
    "curly quotes": CLEAN.replace('"anomaly"', "“anomaly”").encode(),
    "capital choice": CLEAN.replace("anomaly", "Anomaly ").encode(),
}


@pytest.mark.parametrize("kind", SAVED_AS)
def test_the_job_is_the_same(tmp_path, kind):
    (tmp_path / "job.toml").write_bytes(SAVED_AS[kind])

    job = load_job(tmp_path / "job.toml")

    assert (job.name, job.data.channels, job.model.task) == ("Kühler", ("a\xa0b",), "anomaly")


@pytest.mark.parametrize("encoding", ["klingon", "zlib"])
def test_an_unknown_encoding_is_refused(tmp_path, encoding):
    (tmp_path / "job.toml").write_bytes(CLEAN.encode())

    with pytest.raises(InputError, match="not a text encoding"):
        load_job(tmp_path / "job.toml", [f"data.encoding={encoding}"])
