"""How fast the device table, `covey status` and `covey --help` answer, with 10,000 devices.

A real `covey serve` runs on a state folder that holds copies of one real device's record, under
other names, tags and reasons. The copies are asleep, so the aggregator is idle. The table is timed
in headless Chromium, from the request for the page until its 50 rows are drawn, and each visit
comes after the console's last reading of the fleet has gone stale.

    python benchmarks/console.py [DEVICES]
"""

import statistics
import sys
import time

from msgspec.structs import replace
from real_fleet import real_fleet
from support.console import Console, chromium, store
from support.fleet import Fleet
from support.logs import job_text, make_job, write_fleet
from support.processes import covey

RUNS = 5
STALE_SECONDS = 3
WHEN_DRAWN = """
const done = arguments[0];
const look = () => document.querySelectorAll("tbody tr").length === 50
  ? requestAnimationFrame(() => done(performance.now() / 1000)) : setTimeout(look, 5);
look();
"""


def make_state(processes, devices):
    fleet = Fleet(make_job(), write_fleet(processes.folder / "logs")).finish()
    roster = fleet.core.fleet.roster
    model, records = roster.by_name["pump-0"], fleet.aggregator.records
    part = fleet.core.run.participants[model.address].record
    for index in range(devices - len(roster.devices)):
        copy = replace(
            model,
            address=f"{index * 7919 % 10**6:012}",
            name=f"truck-{index}",
            tags={"city": f"city-{index % 40}", "model": f"mk{index % 3}"},
            back_at=time.time() + 3600,
        )
        records.put(f"device/{copy.address}", copy)
        reported = replace(part.reported, reason="its battery is under 30%" * (index % 20 == 0))
        own = replace(part, address=copy.address, reported=reported)
        records.put(f"participant/{copy.address}", own)
    for save in records.drain():
        fleet.aggregator.store.apply(save)
    store(fleet, processes.state)


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def report(what, seconds):
    print(f"{what:45} {statistics.median(seconds):5.2f} s  (slowest {max(seconds):.2f})")


def measure(processes, devices):
    make_state(processes, devices)
    (job := processes.folder / "job.toml").write_text(job_text())
    processes.serve(job, "--broker", "embedded")
    console, state = Console(processes), ("--state", processes.state)
    assert len(processes.status.devices) == devices
    for words in (["--help"], ["status", *state], ["status", "--json", *state]):
        times = [timed(lambda words=words: covey(*words)) for _ in range(RUNS)]
        report(" ".join(["covey", *map(str, words[:-2] or words)]), times)
    report("the console's start, at the first visit", [timed(lambda: console.call("/"))])
    with chromium(processes.folder) as browser:
        browser.get(f"{console.url}/#token={console.token}")

        def visit(query):
            browser.get("about:blank")
            time.sleep(STALE_SECONDS)
            browser.get(f"{console.url}/#/devices?{query}")
            return browser.execute_async_script(WHEN_DRAWN)

        report("the device table", [visit("") for _ in range(RUNS)])
        searched = [visit("search=city-7&sort=-traffic") for _ in range(RUNS)]
        report("the device table, searched and sorted", searched)
    report("/metrics", [time.sleep(STALE_SECONDS) or timed(lambda: console.call("/metrics"))])


if __name__ == "__main__":
    with real_fleet() as started:
        measure(started, int(sys.argv[1]) if sys.argv[1:] else 10_000)
