import gzip
import random

import numpy as np
import pandas as pd
import pytest
from log_samples import Read, write

from covey.errors import InputError
from covey.logs import delimited, text
from covey.logs.numbers import PLAIN

CLEAN = "time,temp,flow,état\n0.5,20.25,-1200.5,idle\n1.5,21.5,3,run fast\n2.5,-3.75,0.125,idle\n"
HEAD, *BODY = CLEAN.splitlines()


def lines(*rows):
    return "\n".join(rows) + "\n"


def each_line(change):
    return lines(*map(change, CLEAN.splitlines()))


SAVED_AS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled cr": CLEAN.replace("\n", "\r\r\n"),
    "no final line end": CLEAN.rstrip(),
    "end-of-file mark": CLEAN + "\x1a",
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands points": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "thousands commas": CLEAN.replace("-1200.5", '"-1,200.5"'),
    "thousands spaces": CLEAN.replace("1200", "1\u202f200"),
    "quoted decimal commas": each_line(
        lambda line: ",".join(f'"{cell.replace(".", ",")}"' for cell in line.split(","))
    ),
    "blanks": CLEAN.replace("run fast", '"run fast"').replace(",", "   "),
    "padded": CLEAN.replace(",", " , "),
    "spaced": CLEAN.replace(",", ", "),
    "brackets": CLEAN.replace("-3.75", "(3.75)"),
    "trailing minus": CLEAN.replace("-3.75", "3.75-"),
    "typographic minus": CLEAN.replace("-", "−"),
    "exponents": CLEAN.replace("20.25", "2.025E1").replace("0.125", "1.25e-01"),
    "units in cells": CLEAN.replace("20.25", "20.25 °C").replace("21.5", "21.5°C"),
    "trailing separator": each_line(lambda line: line + ","),
    "separator on rows only": lines(HEAD, *(row + "," for row in BODY)),
    "terminator": each_line(lambda line: line + ";"),
    "title": "Boiler room 2\n\n" + CLEAN,
    "metadata": "Serial,1234\nRate,1 Hz\nExported,2025-01-31\n\n" + CLEAN,
    "long preamble": "".join(f"setting {n},{n}\n" for n in range(900)) + CLEAN,
    "excel hint": "sep=,\n" + CLEAN,
    "units row": lines(HEAD, "s,°C,l/min,", *BODY),
    "group row": "LogClock,Boiler,,\n" + CLEAN,
    "commented header": "# made by logger 3\n# " + CLEAN,
    "comments": lines(HEAD, BODY[0], "# 9,9,9,paused", *BODY[1:]),
    "repeated header": lines(HEAD, BODY[0], HEAD, *BODY[1:]),
    "reordered header": lines(HEAD, *BODY[:2], "flow,time,temp,état", "0.125,2.5,-3.75,idle"),
    "empty rows": lines(HEAD, BODY[0], "", ",,,", *BODY[1:], ",,,"),
    "totals": CLEAN + "Total,38,-1197.375,\n",
    "index column": lines("," + HEAD, *(f"{n},{row}" for n, row in enumerate(BODY))),
    "header one short": lines(HEAD, *(f'"{n}",{row}' for n, row in enumerate(BODY, 1))),
    "torn last line": CLEAN + "3.5,2",
    "torn by a power cut": CLEAN + "3.5,22.5,1" + "\0" * 50,
    "torn, then resumed": lines(HEAD, BODY[0], "1.0,9" + "\0" * 9 + BODY[1], BODY[2]),
    "line break in a cell": CLEAN.replace("run fast", '"run\nfast"'),
}
ENCODED = {
    name: CLEAN.encode(name)
    for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
}
ENCODED["gzip"] = gzip.compress(CLEAN.encode())
ENCODED["gzip cut short"] = gzip.compress(CLEAN.encode())[:-6]
ENCODED["preallocated"] = CLEAN.encode() + bytes(3 << 20)


@pytest.mark.parametrize("kind", [*SAVED_AS, *ENCODED])
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, kind):
    (tmp_path / "log").write_bytes(ENCODED.get(kind) or SAVED_AS[kind].encode())

    read = Read(tmp_path / "log")

    assert read.times == [0.5, 1.5, 2.5]
    assert read.numbers("temp") == [20.25, 21.5, -3.75]
    assert read.numbers("flow") == [-1200.5, 3, 0.125]
    assert read.texts("état") == ["idle", "run fast", "idle"]


def test_a_stated_encoding_is_used(tmp_path):
    (tmp_path / "log").write_bytes("温度,x\n1,2\n".encode("shift_jis"))

    assert Read(tmp_path / "log", encoding="shift_jis").numbers("温度") == [1]


def test_columns_without_a_header_are_numbered_or_named_by_the_job(tmp_path):
    path = write(tmp_path / "log", " 1  1 -0.5  ", " 1  2 10.5  ")

    assert Read(path).numbers("column3") == [-0.5, 10.5]
    assert Read(path, columns=["unit", "cycle", "x"]).numbers("cycle") == [1, 2]
    with pytest.raises(InputError, match=r"has 3 columns, but data\.columns names 2"):
        Read(path, columns=["a", "b"])


def test_names_are_found_between_a_title_and_rows_of_units(tmp_path):
    path = write(
        tmp_path / "log",
        '"TOA5","Ridge","CR300","1001"',
        '"TIMESTAMP","RECORD","AirT","RH"',
        '"TS","RN","°C","%"',
        '"","","Avg","Smp"',
        '"2025-03-02 06:00:00",0,"NAN",45.5',
        '"2025-03-02 06:10:00",1,20.5,46',
    )

    assert Read(path).numbers("AirT") == [None, 20.5]


@pytest.mark.parametrize(
    ("rows", "settings", "names"),
    [
        (["#YY MM DD hh mm WSPD", "#yr mo dy hr mn m/s", "2024 1 1 0 0 2.5"], {}, ["WSPD"]),
        (["#group,no,yes,no", ",table,site,level", ",0,hut,2.5"], {}, ["level"]),
        (["1x,2x", "1.5,2.5"], {}, ["2x"]),
        (["a,b", "volt,amp", "1.5,2.5"], {"channels": ["b"]}, ["b"]),
        (["level", "2,5"], {"decimal": ","}, ["level"]),
    ],
)
def test_headers_that_are_easy_to_mistake(tmp_path, rows, settings, names):
    read = Read(write(tmp_path / "log", *rows), **settings)

    assert (read.names[-1:], read.numbers(names[0])) == (names, [2.5])


def test_repeated_names_take_the_group_above_them(tmp_path):
    path = write(tmp_path / "log", "accel,,gyro,", "x,y,x,y", "1,2,3,4")

    assert Read(path).names == ["accel x", "accel y", "gyro x", "gyro y"]


@pytest.mark.parametrize("word", ["", "NA", "nan", "null", "None", "#DIV/0!", "-", "inf", "-200"])
def test_words_and_sentinels_for_no_reading(tmp_path, word):
    read = Read(write(tmp_path / "log", "x,y", f"{word},1", "2,3", f"4,{word}"), missing=[-200])

    assert (read.numbers("x"), read.numbers("y")) == ([None, 2, 4], [1, 3, None])
    assert read.skipped == {}


def test_what_is_skipped_is_counted(tmp_path):
    rows = ["time,x,y", "0,1,about 2", "1,1,2", "2,1", "3,1,2,9,9", "4,1,2", "soon,1,2", "5,1,2"]

    read = Read(write(tmp_path / "log", *rows))

    assert read.numbers("y") == [None, 2, 2, 2]
    assert read.skipped == {
        'not a number in "y"': 1,
        "too few cells": 1,
        "too many cells": 1,
        "no readable time": 1,
    }


def test_a_last_number_that_lacks_its_usual_decimals_is_torn(tmp_path):
    (tmp_path / "log").write_text("x,y\n" + "1.5,27.25\n" * 20 + "1.5,2")

    assert Read(tmp_path / "log").numbers("y") == [27.25] * 20


def test_a_comma_that_could_be_either_mark_needs_a_setting(tmp_path):
    path = write(tmp_path / "log", "x\ty", "1,250\t3", "2,500\t4")

    with pytest.raises(InputError, match=r"(?s)\d,\d{3}.*data\.decimal"):
        Read(path)
    assert Read(path, decimal=",").numbers("x") == [1.25, 2.5]
    assert Read(path, decimal=".").numbers("x") == [1250, 2500]


@pytest.mark.parametrize("rows", [["time,x", "0,20,5", "1,19,5"], ["x,y", "1,5,2,5", "3,5,4,5"]])
def test_unquoted_decimal_commas_are_refused_not_misread(tmp_path, rows):
    with pytest.raises(InputError, match="more cells than column names"):
        Read(write(tmp_path / "log", *rows))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"time,x\n", "no rows"),
        (bytes(range(256)) * 9, "not text"),
        (b"PK\3\4rest", "workbook"),
        (b"7" * (3 << 20), "longer than 1 MiB"),
        (b"1," * 5000 + b"\n", "more than 4096 columns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_log_is_refused(tmp_path, content, cause):
    (tmp_path / "log").write_bytes(content)

    with pytest.raises(InputError, match=cause):
        Read(tmp_path / "log")


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("line_by_line", [False, True])
def test_every_parser_reads_what_pandas_wrote(tmp_path, monkeypatch, seed, line_by_line):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        rng.normal(size=(150, 3)) * 10.0 ** rng.integers(-6, 9, 3), columns=[*"abc"]
    )
    table.loc[rng.random(150) < 0.1, "b"] = np.nan
    table["label"] = rng.choice(["up", "down stairs", "a;b,c" if seed % 4 == 0 else "ü" * 30], 150)
    options = [{}, {"sep": ";", "decimal": ","}, {"sep": "\t"}][seed % 3]
    digits = rng.choice([None, "%.4f", "%.6e", "%.18e", "%+.2f", "%g"])
    table.to_csv(tmp_path / "log", index=False, float_format=digits, **options)
    monkeypatch.setattr(text, "BLOCK_BYTES", int(rng.integers(500, 9000)))
    if line_by_line:
        monkeypatch.setattr(delimited, "_parse_regular", lambda *_: None)

    read = Read(tmp_path / "log")

    expected = pd.read_csv(tmp_path / "log", **options)
    for name in "abc":
        np.testing.assert_allclose(np.array(read.numbers(name), float), expected[name], rtol=1e-12)
    assert read.texts("label") == table["label"].tolist()


@pytest.mark.parametrize("other", ["2", ""], ids=["full rows", "beside blanks"])
def test_a_plain_number_reads_exactly_as_python_reads_it(tmp_path, other):
    rng, letters = random.Random(0), "0123456789" * 5 + "...--+eE"
    cells = ("".join(rng.choices(letters, k=rng.randrange(1, 28))) for _ in range(20_000))
    cells = [cell for cell in cells if PLAIN.fullmatch(cell) and abs(float(cell)) < 1e38]
    rows = [*["1.5,2"] * 3000, *(f"{cell},{other}" for cell in cells)]

    read = Read(write(tmp_path / "log", "x,y", *rows))

    assert len(cells) > 3000
    assert read.numbers("x")[3000:] == [float(cell) for cell in cells]


@pytest.mark.parametrize(
    ("row", "values", "skipped"),
    [
        (",7", [None], {}),
        ("#N/A,7", [None], {}),
        ("0x10,7", [16], {}),
        ("−2.5,7", [-2.5], {}),
        ("2.5 V,7", [2.5], {}),
        ("1_000,7", [None], {'not a number in "x"': 1}),
        ("1e+0x,7", [None], {'not a number in "x"': 1}),
        (",", [], {}),
    ],
)
def test_an_odd_cell_far_down_a_column_of_plain_numbers(tmp_path, row, values, skipped):
    read = Read(write(tmp_path / "log", "x,y", *["1.5,2"] * 3000, row, "3.5,2"))

    assert (read.numbers("x")[3000:], read.skipped) == ([*values, 3.5], skipped)


def test_missing_values_keep_a_block_on_the_fast_path(tmp_path, monkeypatch):
    monkeypatch.delattr(delimited, "_parse_line_by_line")

    read = Read(write(tmp_path / "log", "x,y", *["1.5,2"] * 3000, ",2", "NA,2", "2.5,"))

    assert read.numbers("x")[-4:] == [1.5, None, None, 2.5]
    assert read.numbers("y")[-2:] == [2, None]


def test_a_label_longer_than_those_above_it_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.delattr(delimited, "_parse_line_by_line")

    read = Read(write(tmp_path / "log", "x,label", *["1.5,up"] * 3000, f"2.5,{'down' * 20}"))

    assert read.texts("label")[-2:] == ["up", "down" * 20]


@pytest.mark.parametrize("blank", ["\f", "\xa0"])
def test_a_line_of_unusual_blanks_in_a_log_separated_by_blanks(tmp_path, blank):
    read = Read(write(tmp_path / "log", "x y", "1.5 2", blank, "2.5 3"))

    assert read.numbers("x") == [1.5, 2.5]


def test_a_line_torn_after_a_quoted_cell_is_no_row(tmp_path):
    read = Read(write(tmp_path / "log", "x y", *['"1.5" "2"'] * 20, '"2.5" '))

    assert (read.numbers("x"), read.skipped) == ([1.5] * 20, {"too few cells": 1})
