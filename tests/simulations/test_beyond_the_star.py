"""`covey simulate` on split, peer and graph jobs."""

import pytest
from support.logs import job_text
from support.processes import covey_json
from support.roads import road_text, write_road


def simulate(tmp_path, text, logs, *flags):
    (tmp_path / "job.toml").write_text(text)
    return covey_json("simulate", tmp_path / "job.toml", logs, "--out", tmp_path / "out", *flags)


def test_a_graph_is_scored_with_the_readings_of_the_neighbours_that_share(tmp_path):
    train, test = write_road(tmp_path / "train"), write_road(tmp_path / "test", seed=1)
    text, flags = road_text() + "readings = true\n", ("--test", test)

    shared = simulate(tmp_path, text, train, *flags)
    alone = simulate(tmp_path, text, train, *flags, "--set", "scenario.shares_readings=false")

    assert shared["metrics"]["rmse"] < 0.85 * alone["metrics"]["rmse"]
    assert any("to other devices" in note for note in shared["notes"])


@pytest.mark.parametrize("hours", [0, 2])
def test_a_site_trains_by_itself_in_a_scenarios_outage(tmp_path, pump_logs, hours):
    text = job_text() + '[aggregate]\nmode = "peer"\n[peer]\nrounds = 5\n'

    report = simulate(tmp_path, text, pump_logs, "--set", f"scenario.outage_hours={hours}")

    assert any(("to other devices" if hours else "no site trained") in x for x in report["notes"])


@pytest.mark.parametrize("keys", ['method = "split"', '[aggregate]\nmode = "peer"'])
def test_each_other_approach_can_be_compared_with_it(tmp_path, pump_logs, keys):
    text = job_text(2, architecture="mlp") + keys

    report = simulate(tmp_path, text, pump_logs, "--compare")

    assert report["comparison"] and not [
        each["note"] for each in report["comparison"] if each["note"]
    ]


def test_a_job_can_be_made_split_later_in_the_rehearsal(tmp_path, pump_logs):
    text = job_text(2, architecture="mlp")
    (later := tmp_path / "split.toml").write_text(text + 'method = "split"')

    [step] = simulate(tmp_path, text, pump_logs, "--then", f"apply {later}")["steps"]

    assert step["health"] == "ok"
