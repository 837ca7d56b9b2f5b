"""A start without an earlier start's flags changes nothing back, and each change is audited."""

import pytest
from support.logs import job_text
from support.processes import covey, covey_json, free_port

from aggregator.brokers.choice import BrokerFlags, choose
from aggregator.fleet.keys import FleetKeys
from covey.errors import InputError


@pytest.fixture
def job(tmp_path):
    path = tmp_path / "job.toml"
    path.write_text(job_text())
    return path


def test_a_set_outlasts_restarts_until_it_is_unset_or_the_file_says_otherwise(processes, job):
    def restart(*flags):
        processes.kill("aggregator")
        processes.serve(job, *flags)

    def edits():
        log = covey_json("audit", "--state", processes.state)["audit"]
        return [each["arguments"] for each in log if each["operation"] == "edit"]

    settings = "--set", "link.budget_mb=5", "--set", "privacy.secure_aggregation=true"
    processes.serve(job, *settings, "--console", "off")
    job.write_text(job_text(rounds=9))
    restart()
    status = processes.status
    assert status.budget and status.budget.bytes == 5e6 and status.privacy.secure_aggregation
    assert (status.rounds, status.console) == (9, None)
    assert "link.budget_mb=5" in covey("status", "--state", processes.state).stdout

    job.write_text(job_text(rounds=9) + "[link]\nbudget_mb = 8\n")
    processes.until(lambda: processes.status.budget.bytes == 8e6)
    assert processes.status.overrides == {"privacy.secure_aggregation": "true"}

    address = f"127.0.0.1:{free_port()}"
    restart("--unset", "privacy.secure_aggregation", "--console", address)
    assert processes.status.privacy is None and processes.status.overrides == {}
    assert edits() == [
        {"train.rounds": {"old": 4, "new": 9}},
        {"link.budget_mb": {"old": 5, "new": 8}},
        {"--console": {"old": "off", "new": address}},
        {"privacy.secure_aggregation": {"old": True, "new": False}},
    ]


@pytest.fixture
def start():
    from aggregator.job_file import JobFile

    return lambda path, earlier, *settings, unset=(): JobFile(path, settings, unset).start(earlier)


def test_a_flag_beats_an_edit_while_it_is_given_and_the_edit_wins_once_it_is_not(job, start):
    from aggregator.job_file import JobFile

    source = JobFile(job, ("train.rounds=7",))
    overrides = source.start({}).overrides
    job.write_text(job_text(rounds=9))
    running = source.reload(overrides)
    assert running.job.train.rounds == 7
    assert start(job, running.overrides).job.train.rounds == 9
    given_again = source.start(running.overrides)
    assert start(job, given_again.overrides).job.train.rounds == 7


def test_a_path_that_was_set_is_found_from_another_folder(job, start, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    (tmp_path / "here" / "net.py").touch()
    monkeypatch.chdir(tmp_path / "here")
    first = start(job, {}, "model.architecture=net.py")
    monkeypatch.chdir(tmp_path)
    assert start(job, first.overrides).job == first.job


def test_a_mistyped_unset_and_an_override_that_no_longer_fits_are_refused(job, start):
    overrides = start(job, {}, "link.budget_mb=5").overrides
    with pytest.raises(InputError, match=r'Did you mean "link\.budget_mb"'):
        start(job, overrides, unset=("link.budget",))
    assert start(job, overrides, unset=("link",)).job.link.budget_mb is None
    with pytest.raises(InputError, match=r"An earlier --set gave link\.budget_mb=5"):
        start(job, overrides, "link.keepalive=2")


@pytest.mark.parametrize(
    "flags", [{"listen": "127.0.0.1:18830"}, {"broker": "mqtt://me:secret@127.0.0.1:18830"}]
)
def test_the_address_for_devices_outlasts_a_start_without_it(flags, tmp_path):
    def location(last, **flags):
        return choose(
            BrokerFlags(**flags), tmp_path, "fleet", bytes(32), FleetKeys(0, b"", b""), last
        ).location

    first = location(None, **flags, advertise="fleet.test:1883")
    assert location(first, **flags).url == "mqtt://fleet.test:1883"
    assert "secret" not in repr(first)
    assert location(first, broker="mqtt://other:1").url == "mqtt://other:1"


def test_a_new_port_keeps_mosquitto_and_the_advertised_host(tmp_path):
    flags = BrokerFlags("mosquitto", "127.0.0.1:18830", "fleet.test:18830")
    first = choose(flags, tmp_path, "fleet", bytes(32), FleetKeys(0, b"", b""), None).location
    moved = choose(
        BrokerFlags(listen="127.0.0.1:18831"),
        tmp_path,
        "fleet",
        bytes(32),
        FleetKeys(0, b"", b""),
        first,
    )

    assert moved.location.url == "mqtts://fleet.test:18831"
