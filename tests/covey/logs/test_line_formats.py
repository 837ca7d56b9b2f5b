import pytest
from log_samples import Read, write


@pytest.mark.parametrize(
    ("form", "times"),
    [
        ("temp:2{n}.5,hum:4{n}", None),
        ("temp=2{n},5;hum=4{n}", None),
        ("temp: 2{n}.5 °C  hum: 4{n} %", None),
        ('time={n} note="a b=c" temp=2{n}.5 hum=4{n}', [0, 1, 2]),
        ("00:00:0{n} INFO temp=2{n}.5, hum=4{n}", [0, 1, 2]),
        ("00:00:0{n}.000 -> temp:2{n}.5,hum:4{n}", [0, 1, 2]),
    ],
)
def test_lines_that_name_their_values(tmp_path, form, times):
    read = Read(write(tmp_path / "log", "Starting", *(form.format(n=n) for n in range(3))))

    assert (read.numbers("temp"), read.numbers("hum")) == ([20.5, 21.5, 22.5], [40, 41, 42])
    assert (read.times, read.skipped) == (times, {"no named readings": 1})


def test_a_table_with_pairs_in_a_remark_is_a_table(tmp_path):
    read = Read(write(tmp_path / "log", "time,x,note", *(f"{n},1.5,code=3" for n in range(5))))

    assert read.names == ["time", "x", "note"]


@pytest.mark.parametrize(
    ("header", "form"),
    [
        ("time,x,y", '="00:00:0{n}",="2{n}.5",4'),
        ('"time,x,y"', '"00:00:0{n},2{n}.5,4"'),
        ('"time;""x"";y"', '"00:00:0{n};""2{n},5"";4"'),
        ("00:00:00.000 -> x,y", "00:00:0{n}.000 -> 2{n}.5,4"),
        ("00:00:00.000 -> x y", "00:00:0{n}.000 -> 2{n}.5 4"),
        ("00:00:00.000 -> x", "00:00:0{n}.000 -> 2{n}.5"),
    ],
)
def test_wrapped_lines_read_as_plain_ones(tmp_path, header, form):
    read = Read(write(tmp_path / "log", header, *(form.format(n=n) for n in range(3))))

    assert (read.times, read.numbers("x"), read.skipped) == ([0, 1, 2], [20.5, 21.5, 22.5], {})


def test_a_quoted_decimal_comma_is_one_cell(tmp_path):
    assert Read(write(tmp_path / "log", '"x"', '"20,5"', '"21,5"')).numbers("x") == [20.5, 21.5]
