"""The console's process, Prometheus, systemd and the logs, with a real `covey serve`."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote, urlsplit
from urllib.request import urlopen

import pytest
from support.console import Console, need_program
from support.logs import job_text
from support.processes import COVEY, children_of, covey, free_port, listening

ROOT = Path(__file__).parents[2]
PROMETHEUS = ROOT / "deploy" / "prometheus"
BOARD = ROOT / "deploy" / "grafana" / "covey.json"


@pytest.fixture
def job(tmp_path):
    path = tmp_path / "job.toml"
    path.write_text(job_text(devices=1))
    return path


def consoles(processes):
    family = children_of(processes.running["aggregator"].pid)
    return [each for each in family if "aggregator.console" in each.cmdline()]


def promtool(*words, **options):
    program = need_program("promtool", "prometheus")
    done = subprocess.run([program, *words], capture_output=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def test_prometheus_scrapes_a_fleet_that_a_stuck_console_never_held_up(
    processes, job, pump_logs, tmp_path
):
    token = processes.serve(job)
    console = Console(processes)
    assert console.url in processes.log("aggregator") and consoles(processes) == []
    assert console.token not in processes.log("aggregator")
    assert console.read("/readyz") == {"alive": True, "connected": True}
    promtool("check", "metrics", input=console.call("/metrics").body)

    config, web = tmp_path / "prometheus.yml", free_port()
    example = (PROMETHEUS / "prometheus.yml").read_text().replace("30s", "1s")
    example = example.replace("127.0.0.1:8420", urlsplit(console.url).netloc)
    config.write_text(example.replace("alerts.yml", str(PROMETHEUS / "alerts.yml")))
    flags = f"--web.listen-address=127.0.0.1:{web}", f"--storage.tsdb.path={tmp_path / 'series'}"
    program = need_program("prometheus", "prometheus")
    processes.start("prometheus", program, f"--config.file={config}", *flags)

    [frozen] = consoles(processes)
    frozen.suspend()
    try:
        processes.agent("pump-0", pump_logs / "pump-0", token)
        processes.until(lambda: processes.status.done)
    finally:
        frozen.kill()
    processes.says("aggregator", "the console died")
    metrics = console.call("/metrics").body
    promtool("check", "metrics", input=metrics)
    assert b"pump" not in metrics

    def query(expression):
        expression = quote(expression)
        try:
            with urlopen(f"http://127.0.0.1:{web}/api/v1/query?query={expression}") as answer:
                return [float(each["value"][1]) for each in json.load(answer)["data"]["result"]]
        except OSError:
            return []

    processes.until(lambda: query("covey_done") == [1])
    assert query("covey_rounds_total") == query('covey_updates_total{outcome="merged"}') == [4]
    assert query('covey_devices{state="ready"}') == query("covey_release_devices") == [1]
    assert query("covey_train_loss") == [processes.status.train_loss]
    served = set(re.findall(r"^covey_\w+", metrics.decode(), re.MULTILINE))
    # This job has no epsilon, no predictions and no new labels.
    served |= {f"covey_privacy_epsilon_{each}" for each in ("spent", "budget", "total_spent")}
    served |= {"covey_live_score", "covey_live_timestamp_seconds", "covey_unfamiliar_ratio"}
    served |= {"covey_prediction_timestamp_seconds", "covey_commonest_prediction_ratio"}
    used, drawn, listed = (
        set(re.findall(r"covey_\w+", path.read_text()))
        for path in (PROMETHEUS / "alerts.yml", BOARD, ROOT / "docs" / "metrics.md")
    )
    assert used | drawn <= served == listed

    def is_drawn(panel):
        text = panel["targets"][0]["expr"].replace("$instance", urlsplit(console.url).netloc)
        return query(text.replace("$__rate_interval", "1m"))

    panels = json.loads(BOARD.read_text())["panels"]
    empty = {"Alerts", "RMSE", "Unfamiliar windows"}
    processes.until(lambda: {each["title"] for each in panels if not is_drawn(each)} == empty)

    processes.until(lambda: list((processes.state / "tensorboard").iterdir()))
    processes.kill("aggregator")
    processes.until(lambda: not listening(urlsplit(console.url).port), seconds=10)


def test_the_board_fits_grafanas_schema(tmp_path):
    """Grafana's own models, which are generated from its schemas, drop whatever those lack."""
    from grafana_foundation_sdk.cog.encoder import JSONEncoder
    from grafana_foundation_sdk.cog.plugins import register_default_plugins
    from grafana_foundation_sdk.models.dashboard import Dashboard

    def within(ours, theirs):
        if isinstance(ours, dict):
            return all(key in theirs and within(each, theirs[key]) for key, each in ours.items())
        return all(map(within, ours, theirs)) if isinstance(ours, list) else ours == theirs

    def kept(board):
        return within(board, json.loads(JSONEncoder().encode(Dashboard.from_json(board))))

    register_default_plugins()
    board = json.loads(BOARD.read_text())
    assert kept(board) and not kept(json.loads(BOARD.read_text().replace("legendFormat", "legend")))
    texts = [each["expr"] for panel in board["panels"] for each in panel["targets"]]
    rules = [{"record": f"r{n}", "expr": re.sub(r"\[\$\w+", "[1m", x)} for n, x in enumerate(texts)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "a", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yml")


def test_each_alert_fires_when_it_should():
    promtool("check", "config", PROMETHEUS / "prometheus.yml")
    promtool("test", "rules", Path(__file__).with_name("alerts_test.yml"))


def test_the_consoles_address_may_be_taken_wrong_or_off(processes, job):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        serve = "serve", job, "--state", processes.state, "--console"
        error = json.loads(covey(*serve, address, "--log", "json", expect=2).stderr)
    assert error["level"] == "error" and "address already in use" in error["message"]
    assert "Write HOST:PORT" in covey(*serve, "8420", expect=2).stderr
    processes.serve(job, "--console", "off")
    assert processes.status.console is None


def test_both_daemons_answer_the_watchdog_and_log_json(processes, job, pump_logs, tmp_path):
    with ExitStack() as stack:

        def start(name, address, *words):
            line = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            line.bind(address.replace("@", "\0"))
            line.settimeout(60)
            environment = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "400000", "COVEY_LOG": "json"}
            processes.start(name, *COVEY, *words, **environment)
            assert [line.recv(100) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]

        broker, address = processes.mosquitto(), f"127.0.0.1:{free_port()}"
        flags = "--console", address, "--broker", f"mqtt://127.0.0.1:{broker}"
        start("aggregator", f"@covey-{broker}", "serve", job, "--state", processes.state, *flags)
        token = covey("token", "--state", processes.state).stdout.strip()
        flags = "--join", token, "--data", pump_logs / "pump-0", "--id", 'say "é"'
        start("agent", f"@covey-{broker}-agent", "agent", "--state", tmp_path / "agent", *flags)

    # On a terminal, `status --watch` draws itself again as the job goes on.
    screen, terminal = pty.openpty()
    words = "status", "--watch", "--state", processes.state
    with (
        subprocess.Popen([*COVEY, *words], stdout=terminal) as watch,
        open(screen, "rb", 0) as file,
    ):
        os.close(terminal)
        drawn = bytearray()
        try:
            processes.until(lambda: drawn.extend(file.read(4096)) or drawn.count(b"4 of 4") > 1)
        finally:
            watch.send_signal(signal.SIGINT)
        assert watch.wait(30) == 0 and b"\x1b[H" in drawn

    processes.kill("mosquitto")
    console = Console(processes)
    processes.until(lambda: console.call("/readyz").status == 503)
    assert console.read("/healthz") == {"alive": True, "connected": False}
    for name in ("aggregator", "agent"):
        lines = [json.loads(line) for line in processes.log(name).splitlines()]
        assert any('say "é"' in line["message"] and line["level"] == "info" for line in lines)
