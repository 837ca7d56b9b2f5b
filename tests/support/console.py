"""Calls a real console, over HTTP or through a real browser."""

import http.client
import json
import os
import shutil
from contextlib import closing, contextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

import pytest

from aggregator.key_file import KEY_FILE
from covey.events import Save
from covey.state.folder import Database

_QUIET = "gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage"


def need_program(name, package):
    program = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"{name} is not installed (apt install {package})"
        )
    return program


def store(fleet, folder):
    """Makes a state folder of a fleet that ran in virtual time, for `covey serve` to go on with."""
    records = fleet.aggregator.records
    folder.mkdir(parents=True)
    (folder / KEY_FILE).write_text(fleet.world.secret("aggregator").hex())
    with Database(folder, "aggregator", create=True) as database:
        database.apply(Save({key: records.get_bytes(key) for key in records.names("")}))
        database.commit()


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Console:
    def __init__(self, processes):
        self.url = processes.status.console
        self.token = (processes.state / "console.token").read_text().strip()

    def call(self, path, body=None, **headers):
        """A body makes it a POST. In a header's name, write _ for -."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        with closing(http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)) as line:
            line.request("GET" if body is None else "POST", path, body, headers)
            response = line.getresponse()
            return Answer(response.status, response.headers, response.read())

    def get(self, path, **headers):
        return self.call(path, Authorization=f"Bearer {self.token}", **headers)

    def read(self, path):
        answer = self.get(path)
        assert answer.status == 200, answer.body
        return answer.json

    def operate(self, name, **fields):
        return self.call(f"/api/{name}", json.dumps(fields), Authorization=f"Bearer {self.token}")


@contextmanager
def chromium(folder):
    """Its profile and its downloads are in `folder`."""
    os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = need_program("chromium", "chromium")
    flags = ["--headless", "--no-first-run", *(f"--disable-{each}" for each in _QUIET)]
    flags += [f"--user-data-dir={folder / 'profile'}", "--window-size=1280,900"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.add_experimental_option("prefs", {"download.default_directory": str(folder)})
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    service = webdriver.ChromeService(need_program("chromedriver", "chromium-driver"))
    with webdriver.Chrome(options, service) as browser:
        yield browser
