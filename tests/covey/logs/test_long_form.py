import pytest
from log_samples import write

from covey.job_file import reading_settings
from covey.logs.survey import survey


@pytest.mark.parametrize(
    ("header", "row", "sensor_column"),
    [
        ("time,x,activity", lambda n: f"{n // 10},{n}.5,{'ab'[n // 25 % 2]}", None),
        ("time,x,message", lambda n: f"{n // 10},{n}.5,m{n}", None),
        ("time,x,kind", lambda n: f"{n // 10},{n}.5,{'ab'[n % 2]}", "kind"),
        ("time,x,kind", lambda n: f"{n % 50 // 10},{n}.5,{'ab'[n // 50]}", "kind"),
        ("time,VarName,VarValue,ok", lambda n: f"{n // 2},{'ab'[n % 2]},{n}.5,1", "VarName"),
    ],
    ids=["label", "id", "in turn", "by sensor", "named"],
)
def test_on_a_coarse_clock_only_sensors_make_long_form(tmp_path, header, row, sensor_column):
    path = write(tmp_path / "log", header, *map(row, range(100)))

    assert survey(path, reading_settings(())).sensor_column == sensor_column
