"""Split, peer and graph learning with real processes and real brokers."""

import json
import re
import time

import pytest
from support.logs import job_text, write_fleet
from support.processes import covey, free_port, need_mosquitto
from support.roads import lines, road_text, speeds, write_road

from covey.events import Publish
from covey.predictor import PERSONAL, metadata_of
from covey.reactor import Reactor
from covey.state.folder import load_secret
from covey.wire.endpoint import parse_url
from covey.wire.envelope import Signer
from covey.wire.link import Dial, Link
from covey.wire.token import decode_token
from covey.wire.topics import Lane, address_of, topic
from edge_agent.settings import with_login

PUMPS = "pump-0", "pump-1", "pump-2"


def write_job(processes, text):
    (path := processes.folder / "job.toml").write_text(text)
    return path


def test_a_split_job_outlives_a_kill_on_each_side_and_releases_one_file(processes, tmp_path):
    logs = write_fleet(tmp_path / "logs")
    text = job_text(8, 2, "cnn") + 'method = "split"\ndeadline = 20\n[split]\npipeline = 2\n'
    token = processes.serve(write_job(processes, text))
    for name in PUMPS:
        processes.agent(name, logs / name, token, *["--allow-upload"] * (name != "pump-2"))
    for round, name in ((2, "aggregator"), (4, "pump-0")):
        processes.says("aggregator", f"round {round}: merged")
        processes.kill(name)
        processes.start(name)
    processes.says("aggregator", "the job is done")

    covey("export", "--state", processes.state, "-o", tmp_path / "model.onnx")
    served = [tmp_path / name / "model.onnx" for name in PUMPS]
    released = (tmp_path / "model.onnx").read_bytes()
    processes.until(lambda: all(x.exists() and x.read_bytes() == released for x in served))
    assert "--allow-upload" in processes.status.devices[2].reason
    scored = covey("evaluate", tmp_path / "model.onnx", logs / "pump-2", "--json").stdout
    assert json.loads(scored)["metrics"]["accuracy"] > 0.9


def test_a_site_learns_on_with_the_aggregator_stopped_and_a_peer_killed(processes, tmp_path):
    logs, site = write_fleet(tmp_path / "logs", rows=400), processes.mosquitto()
    text = job_text(2, 3, "mlp") + "steps = 1\ndeadline = 30\n"
    text += '[aggregate]\nmode = "peer"\n[peer]\nafter = 2\nrounds = 40\nserve = true\n'
    text += '[link]\nheartbeat = 4\n[release]\nrule = "always"\n'
    token = processes.serve(write_job(processes, text), "--listen", f"127.0.0.1:{free_port()}")
    for name in PUMPS:
        processes.agent(name, logs / name, token, "--site-broker", f"mqtt://127.0.0.1:{site}")
    processes.says("aggregator", "the job is done")
    processes.kill("aggregator")

    processes.says("pump-2", "round 3, among 3 device(s)")
    processes.kill("pump-2")
    processes.says("pump-0", "round 40, among 2 device(s)")
    assert "a device left the site's round" in processes.log("pump-0")
    processes.says("pump-0", "serving a personal model")
    ours, theirs = re.findall(
        r"loss is (\S+), and release \d+'s is (\S+)", processes.log("pump-0")
    )[-1]
    assert float(ours) < 0.8 * float(theirs)

    for name in ("aggregator", "pump-2"):
        processes.start(name)
    for name in PUMPS:
        processes.says(name, "what the site learned by itself")
    processes.until(lambda: processes.status.done and processes.status.release > 1)
    merged = re.findall(r"learned by itself, up to its round (\d+)", processes.log("aggregator"))
    assert merged.count("40") == 1 and merged == sorted(merged, key=int)
    model = tmp_path / "pump-0" / "model.onnx"
    processes.until(lambda: PERSONAL not in metadata_of(model.read_bytes()))


@pytest.mark.parametrize("broker", ["embedded", "mosquitto"])
def test_a_forecast_reads_its_neighbours_live_and_does_without_a_late_one(
    processes, tmp_path, broker
):
    if broker == "mosquitto":
        need_mosquitto()
    logs, names = write_road(tmp_path / "logs", 3), ("s0", "s1", "s2")
    job = write_job(processes, road_text(3) + "readings = true\nwait = 3\n")
    token = processes.serve(job, "--broker", broker)
    for name in names:
        out = tmp_path / f"{name}.jsonl"
        processes.agent(name, logs / name, token, "--share-readings", "--predictions", out)
    processes.says("aggregator", "the job is done")
    processes.until(lambda: all(each.release for each in processes.status.devices))
    further = speeds(3, 410)

    def log(row, *sensors):
        """Returns s1's prediction for that row, and how long it took."""
        began = time.monotonic()
        for name in sensors:
            with (logs / name / "log.csv").open("a") as file:
                file.write(lines(further[names.index(name)][row : row + 1], row))
            time.sleep(0.5)

        def found():
            made = map(json.loads, (tmp_path / "s1.jsonl").read_text().splitlines())
            return [each for each in made if each["row"] == row + 1]

        return processes.until(found)[0], time.monotonic() - began

    log(400, "s0", "s2", "s1")
    waited, _ = log(401, "s1", "s0", "s2")
    late, seconds = log(402, "s1", "s2")

    assert (waited["neighbours"], late["neighbours"]) == (2, 1) and seconds >= 3
    assert waited["prediction"] == pytest.approx(further[1][401], abs=6)

    assert who_hears(processes, decode_token(token), "s0", names) == {"s1"}


def who_hears(processes, token, speaker, names):
    """With each device's own login, the speaker writes to every inbox, and each reads its own."""
    reactor, links, inboxes, heard = Reactor(), {}, {}, set()
    for name in names:
        secret = load_secret(processes.folder / name / "device.key")
        address = address_of(Signer(secret).public)
        inboxes[name], links[name] = topic(token.fleet, address, Lane.DOWN), Link(reactor)
        login = with_login(parse_url(token.broker), token, secret, address)
        links[name].want(Dial(login, (inboxes[name],), 60))

    def turn():
        reactor.wait(reactor.now() + 0.02)
        events = [(name, each) for name, link in links.items() for each in link.poll()]
        heard.update(name for name, each in events if getattr(each, "payload", b"") == b"hello")

    processes.until(lambda: turn() or all(link.connected for link in links.values()))
    for name in sorted(names, key="s1".__eq__):  # The one that must hear it comes last.
        links[speaker].publish(Publish(inboxes[name], b"hello"))
    processes.until(lambda: turn() or heard)
    for _ in range(25):
        turn()
    for link in links.values():
        link.close()
    return heard
