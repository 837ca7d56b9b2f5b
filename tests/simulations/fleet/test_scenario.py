from collections import Counter

import pytest
from support.logs import make_job

from covey.errors import InputError
from simulations.fleet.scenario import LINKS, load_scenario

TEXT = """\
link = "lte"
hours_per_day = 12

[[group]]
share = 0.25
link = "nb-iot"

[[group]]
devices = ["pump-1?"]
fault = "scale"
"""
NAMES = [f"pump-{index}" for index in range(100)]


def test_groups_are_apart_of_exact_size_and_inherit_what_they_leave_out(tmp_path):
    (tmp_path / "s.toml").write_text(TEXT)
    assigned = load_scenario(tmp_path / "s.toml", ["hours_per_day=6"]).assign(NAMES, 0)

    assert Counter((each.link, each.fault, each.hours_per_day) for each in assigned) == {
        (LINKS["lte"], "none", 6): 65,
        (LINKS["nb-iot"], "none", 6): 25,
        (LINKS["lte"], "scale", 6): 10,
    }
    assert {each.fault for each in assigned[10:20]} == {"scale"}


def test_shares_that_add_up_to_one_leave_nobody_out():
    scenario = load_scenario({"group": [{"share": 1 / 3, "tags": {"n": n}} for n in "abc"]})
    assert sorted(Counter(x.tags["n"] for x in scenario.assign(NAMES, 0)).values()) == [33, 33, 34]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_an_editor_saves_it_reads_alike(tmp_path, encoding):
    typed = TEXT.replace('"nb-iot"', "“NB-IoT”").replace("\n", "\r\n")
    (tmp_path / "typed.toml").write_bytes(typed.encode(encoding))
    (tmp_path / "clean.toml").write_text(TEXT)
    assert load_scenario(tmp_path / "typed.toml") == load_scenario(tmp_path / "clean.toml")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"link": "satelite"}, 'Did you mean "satellite"'),
        ({"link": {"latancy": 1}}, 'Did you mean "latency"'),
        ({"hour_per_day": 3}, 'Did you mean "hours_per_day"'),
        ({"hours_per_day": 25}, "hours_per_day: expected float <= 24"),
        ({"churn": float("nan")}, "churn"),
        ({"work_seconds": [1, 2, 3]}, "work_seconds"),
        ({"group": [{"fault": "scale"}]}, "either share or devices"),
        ({"group": [{"share": 0.6}, {"share": 0.6}]}, "add up to 1.2"),
        ({"group": 3}, "not a table"),
        ({"group": [{"share": 0.001}] * 101}, "Keep to 100"),
        ({"group": [{"devices": "valve-*"}]}, "matches no device"),
    ],
)
def test_a_bad_scenario_is_explained(table, message):
    with pytest.raises(InputError, match=message):
        load_scenario(table).assign(NAMES, 0)


def test_labels_cant_be_flipped_where_there_are_none():
    with pytest.raises(InputError, match="trains on none"):
        load_scenario({"fault": "flip_labels"}).check(make_job("model.task=anomaly"))
