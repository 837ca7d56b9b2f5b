"""Runs the manual's commands as they are written, each daemon as if in its own terminal."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.processes import need

DOCS = Path(__file__).parents[1] / "docs"
ELSEWHERE = re.compile(r"\bpip |sudo |TOKEN|example\.com")
"""Lines that need another machine. `test_packaging.py` installs, and `test_docs.py` parses them."""
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


class Reader:
    def __init__(self, processes):
        self.processes, self.folder = processes, processes.folder / "work"
        self.folder.mkdir()

    def follow(self, name):
        """Returns all that the page's commands printed."""
        said = []
        for language, body in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (DOCS / name).read_text()):
            if language in ("python", "c"):
                (self.folder / body.split()[1]).write_text(body)
            elif language == "sh":
                lines = body.replace("\\\n", "").splitlines()
                said += (self._type(line) for line in lines if not ELSEWHERE.search(line))
        return "\n".join(said)

    def _type(self, line):
        daemons = {"covey serve": "serving ", "covey agent": " starts"}
        watchers = {"covey status --watch": ", done", "tail -F": "}\n"}
        for start, sign in (daemons | watchers).items():
            if line.startswith(start):
                name = f"terminal-{len(self.processes.running)}"
                script = f'cd "$0" && exec {line}'
                self.processes.start(name, "bash", "-c", script, self.folder, PATH=PATH)
                self.processes.until(lambda: sign in self.processes.log(name), 200)  # noqa: B023
                if start in watchers:
                    self.processes.kill(name)
                return self.processes.log(name)
        environment = os.environ | {"PATH": PATH}
        done = subprocess.run(
            ["bash", "-ec", line],
            cwd=self.folder,
            env=environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, f"{line}\n{done.stdout[-1000:]}{done.stderr[-2000:]}"
        assert "Traceback" not in done.stderr, done.stderr[-2000:]
        return done.stdout

    def lines(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]


@pytest.fixture
def reader(processes):
    return Reader(processes)


def figure(name, said):
    return float(re.search(rf"(?m)^{name} +([\d.]+)", said)[1])


def test_the_first_fleet_and_the_pages_that_go_on_from_it(reader):
    need("cc")
    assert figure("accuracy", reader.follow("first-fleet.md")) > 0.75
    assert reader.lines("out.jsonl")[0]["source"].endswith("new.csv")
    assert re.search(r"(?m)^\S+ ROW \S+$", reader.follow("python.md"))
    assert len((reader.folder / "embed.py").read_text().splitlines()) <= 20
    assert re.search(r"(?m)^ABD [\d.]+$", reader.follow("small-targets.md"))
    for page in ("models", "strategies", "simulating", "operating", "releases", "security"):
        reader.follow(f"{page}.md")


def test_activity(reader):
    assert figure("accuracy", reader.follow("activity.md")) > 0.75
    assert reader.lines("out.jsonl")[0]["source"].endswith("new.csv")


def test_vibration(reader):
    assert figure("accuracy", reader.follow("vibration.md")) > 0.95
    assert reader.lines("out.jsonl")[0]["prediction"] == "worn"


def test_images(reader, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("microsoft/resnet-18", "config.json", etag_timeout=30)
    except OSError as error:
        pytest.skip(f"the page's trunk can't be downloaded: {error}")
    assert figure("accuracy", reader.follow("images.md")) > 0.9
    assert reader.lines("out.jsonl")[0]["prediction"] == "rusty"


def test_forecasts(reader):
    said = reader.follow("forecasts.md")
    assert figure("skill", said) > 0 and 0.7 < figure("coverage", said) < 0.9
    assert len(reader.lines("out.jsonl")[0]["q90"]) == 24


def test_alarms(reader):
    assert figure("faults_found", reader.follow("alarms.md")) == 6
    first = reader.lines("events.jsonl")[0]
    assert first["state"] == "start" and first["start"].startswith("2026-03-02T02:1")
