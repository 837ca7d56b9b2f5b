"""The console in headless Chromium, against a live fleet of real processes."""

import signal
import tomllib

import pytest
from selenium.webdriver import Keys
from support.console import Console, chromium, need_program
from support.logs import STATES, job_text
from support.plant import nearest_mean_model
from support.processes import covey, free_port, listening
from support.visitor import Visitor

from aggregator.brokers.certificate import issue
from aggregator.fleet.keys import FleetKeys
from simulations import api

HTML = "<img src=x onerror=document.title='owned'>"
NAME = "<b>pump</b>/../?#&"
SETTINGS = "release.every=2", "release.stages=[]", "train.interval=0.5", "data.held_out=0.4"


def serve(processes, job, *flags):
    """On a port of its own: once it stops, another test's console would take the usual one."""
    return processes.serve(job, "--console", f"127.0.0.1:{free_port()}", *flags)


@pytest.fixture
def browser(tmp_path):
    with chromium(tmp_path) as started:
        yield started


def test_an_operator_watches_and_steers_a_live_fleet(browser, processes, pump_logs, tmp_path):
    job = tmp_path / "job.toml"
    job.write_text(job_text(rounds=0, devices=2))
    token = serve(
        processes, job, *(f"--set={each}" for each in (*SETTINGS, "release.approval=true"))
    )
    console = Console(processes)
    page = Visitor(browser, console.url)
    page.visit("")
    page.sees("Sign in")
    assert "pumps" not in browser.page_source
    field = browser.find_element("name", "token")
    field.send_keys("guess", Keys.ENTER)
    page.sees("That is not the console's token")
    field = browser.find_element("name", "token")
    field.clear()
    field.send_keys(console.token, Keys.ENTER)
    page.sees("No device has joined yet")
    page.script("window.neverReloaded = true")

    processes.agent("pump-0", pump_logs / "pump-0", token)
    processes.agent("pump-1", pump_logs / "pump-1", token, "--id", NAME, "--tag", f"site={HTML}")
    page.until(lambda: len(page.points()) == 2)
    first = page.points()

    # A change asks first.
    page.click("Approve")
    page.sees("Approve release 1?", "dialog")
    assert processes.status.release is None
    page.click("Approve", "//dialog")
    page.sees("Release 1 is rolling out", "#toast")
    models = [tmp_path / name / "model.onnx" for name in ("pump-0", "pump-1")]
    page.sees("On 2 of 2 devices")
    release_1 = models[0].read_bytes()
    page.sees("Release 2 is on its way")
    page.until(lambda: all(now > then for now, then in zip(page.points(), first, strict=True)))

    # By keyboard alone, while the page is being updated.
    page.tab_to("Training loss")
    page.type(Keys.HOME)
    page.until(lambda: page.text(".aside").splitlines()[0].endswith("at round 1"))
    page.tab_to("Pause training")
    page.type(Keys.ENTER, Keys.ESCAPE)
    assert not processes.status.paused and page.text("dialog[open]") == ""
    page.type(Keys.ENTER, Keys.TAB, Keys.ENTER)
    page.sees("paused", "#top")

    page.click("Releases", "//nav")
    page.sees("History")
    page.click("Approve")
    page.click("Approve", "//dialog")
    processes.until(lambda: all(each.read_bytes() != release_1 for each in models))
    page.click("Roll back to this")
    page.click("Roll back", "//dialog")
    processes.until(lambda: all(each.read_bytes() == release_1 for each in models))
    page.sees("An operator rolled it back", "tbody")
    assert processes.status.pinned
    page.click("Unpin")
    page.click("Unpin", "//dialog")
    processes.until(lambda: not processes.status.pinned)
    page.sees("Pin", "tbody")
    page.click("Download", "//tr[contains(., 'Release 1')]")
    saved = tmp_path / "release-1.onnx"
    page.until(lambda: saved.exists() and saved.read_bytes() == release_1)

    page.click("Devices", "//nav")
    page.sees(f"site={HTML}", "tbody")
    processes.running["pump-0"].terminate()
    page.sees("Its agent was stopped", "tbody tr:first-child")
    page.tab_to("Search devices")
    page.type("ONERROR")
    page.sees("1–1 of 1")
    page.click(NAME)
    page.sees(NAME, "h1")
    page.click("Revoke")
    page.sees(f"Revoke {NAME}?", "dialog")
    page.click("Revoke", "//dialog")
    page.sees("This device was revoked")
    page.click("Audit", "//nav")
    done = ["Revoke", "Unpin", "Rollback", "Approve", "Pause", "Approve", "Token"]
    page.until(lambda: page.text("td.lead").splitlines() == done)
    assert page.script("return window.neverReloaded")

    # On a phone, nothing runs off the side. On no page has the text become an element.
    page.use_a_phone()
    for place in ("Overview", "Devices", "Releases", "Cost", "Audit"):
        page.click(place, "//nav")
        page.until(lambda place=place: browser.title == f"{place} · pumps · Covey")
        assert page.script("return document.documentElement.scrollWidth") <= 360, place
        assert "pump" not in page.text("main b") and not browser.find_elements(
            "css selector", "main img"
        )
    background = "return getComputedStyle(document.documentElement).backgroundColor"
    light = page.script(background)
    browser.find_element("css selector", ".theme").click()
    assert page.script(background) != light
    assert {"401" in each["message"] for each in browser.get_log("browser")} == {True}

    page.script("sessionStorage.clear()")
    browser.refresh()
    page.sees("Sign in")
    page.visit(f"token={console.token}")
    page.sees("Training loss")
    assert console.token not in browser.current_url
    processes.running["aggregator"].terminate()
    page.sees("The aggregator does not answer")


def behind_tls(processes, url, folder):
    """HAProxy, as docs/operating.md says to set a proxy up."""
    port, key, certificate = free_port(), folder / "proxy.pem.key", folder / "proxy.pem"
    issue(key, certificate, "127.0.0.1", bytes(32), FleetKeys(0, b"", b""))
    lines = ["listen console", "mode http", "option forwardfor"]
    lines += [f"timeout {each} 60s" for each in ("connect", "client", "server")]
    lines += [f"bind 127.0.0.1:{port} ssl crt {certificate}", f"server it {url.split('//')[1]}"]
    (folder / "proxy.cfg").write_text("\n".join(lines) + "\n")
    processes.start("proxy", need_program("haproxy", "haproxy"), "-db", "-f", folder / "proxy.cfg")
    processes.until(lambda: listening(port))
    return f"https://127.0.0.1:{port}"


def test_each_action_means_the_release_that_was_shown(browser, processes, pump_logs, tmp_path):
    (job := tmp_path / "job.toml").write_text(job_text(rounds=0))
    more = "release.approval=true", "release.rule=always", "release.stages=[0.3, 0.6]"
    token = serve(
        processes, job, *(f"--set={each}" for each in (*SETTINGS, *more, "release.soak=2"))
    )
    for at in range(3):
        processes.agent(f"pump-{at}", pump_logs / f"pump-{at}", token)
    console = Console(processes)
    browser.execute_cdp_cmd("Security.setIgnoreCertificateErrors", {"ignore": True})
    page = Visitor(browser, behind_tls(processes, console.url, tmp_path))
    page.visit(f"token={console.token}")

    def held(release):
        processes.until(lambda: (it := processes.status.rollout) and it.release == release)
        page.sees(f"Release {release} is on its way")

    def refused(label, words):
        page.click(label, "//dialog")
        page.sees(f"{words}. Nothing was changed.", "dialog")
        page.click("Cancel", "//dialog")

    # Another operator is quicker.
    page.click("Releases", "//nav")
    held(1)
    page.click("Approve")
    assert console.operate("rollback").json == {"result": "release 1 is turned down"}
    held(2)
    refused("Approve", "Release 1 is not on its way: release 2 is")
    assert processes.status.rollout.phase == "held"

    page.click("Approve")
    page.click("Approve", "//dialog")
    for stage in ("30%", "60%"):
        page.sees(stage, ".steps [aria-current]")
    held(3)
    assert page.focused("section") and "`" not in page.text("#toast")

    # The focus stays on its row while others arrive above it.
    page.tab_to("Pin")
    console.operate("rollback")
    held(4)
    assert page.focused() == "Pin" and page.focused("tr").startswith("Release 2")
    page.type(Keys.ENTER)
    console.operate("approve")
    held(5)
    refused("Pin", "Release 2 is not live: release 4 is")
    assert not processes.status.pinned

    page.click("Turn down")
    browser.back()
    page.until(lambda: not page.text("dialog[open]"))
    page.click("Turn down")
    page.click("Turn down", "//dialog")
    page.sees("Release 5 is turned down", "#toast")

    page.click("Releases", "//nav")
    page.click("Make live", "//tr[contains(., 'Release 3')]")
    page.sees("It has never run, so it goes to the canaries first", "dialog")
    page.click("Make live", "//dialog")
    page.sees("30%", ".steps [aria-current]")
    assert processes.status.release == 4 and processes.status.rollout.release == 3
    processes.until(lambda: processes.status.serving == {3: 3} and processes.status.release == 3)
    page.click("Make live", "//tr[contains(., 'Release 4')]")
    page.sees("The pin moves here from release 3", "dialog")

    # What has been sent can't be cancelled.
    processes.running["aggregator"].send_signal(signal.SIGSTOP)
    page.click("Make live", "//dialog")
    page.until(lambda: page.text("dialog button:disabled").split() == ["Cancel", "Make", "live"])
    processes.running["aggregator"].send_signal(signal.SIGCONT)
    page.sees("Release 4 is live, and pinned", "#toast")

    viewer = covey("token", "--viewer", "--state", processes.state).stdout.strip()
    page.visit(f"token={viewer}")
    page.click("Releases", "//nav")
    page.sees("read-only", "#top")
    page.until(lambda: set(page.text("main button").split()) == {"Download"})
    assert console.call("/api/unpin", "{}", Authorization=f"Bearer {viewer}").status == 403
    assert processes.status.pinned


def test_trouble_is_never_hidden(browser, processes, pump_logs, tmp_path):
    (job := tmp_path / "job.toml").write_text(job_text(rounds=0))
    token = serve(processes, job, *(f"--set={x}" for x in (*SETTINGS, "train.deadline=3000")))
    for at in range(3):
        processes.agent(f"pump-{at}", pump_logs / f"pump-{at}", token)
    console = Console(processes)
    page = Visitor(browser, console.url)
    page.visit(f"token={console.token}")
    page.sees("On 3 of 3 devices")

    processes.kill("pump-2")
    page.sees("The round waits for it", ".troubles")
    assert "pump-2" in page.text(".troubles")

    (empty := tmp_path / "empty").mkdir()
    for at in range(4):
        processes.agent(f"empty-{at}", empty, token)
    processes.agent("twin", empty, token, "--id", "pump-0")
    page.sees("refused", ".troubles")
    page.sees("And 3 more", ".troubles")

    page.visit("/devices?search=declined")
    page.sees("1–4 of 4")
    console.operate("pin")
    console.operate("revoke", device="pump-1")
    page.visit(f"/devices?release={(release := processes.status.release)}")
    page.until(lambda: f"of {processes.status.serving[release]}" in page.text(".pager"))
    assert "pump-1" not in page.text("tbody")
    page.visit("/device?id=pump-1&state=revoked")
    page.sees("unknown", "section .aside")

    page.use_a_phone()
    page.click("Overview", "//nav")
    page.click("Pause training")
    processes.running["aggregator"].terminate()
    page.sees("This is the last that it said")
    page.click("Pause training", "//dialog")
    page.sees("The aggregator does not answer", "dialog")
    page.click("Cancel", "//dialog")
    page.script("scrollTo(0, 1e6)")
    assert page.script("return document.querySelector('.banner').getBoundingClientRect().top") >= 0
    page.click("Releases", "//nav")
    page.sees("This page can't be loaded now")
    assert page.text("h1") == "Releases"


def test_a_report_can_be_read_on_a_phone(browser, pump_logs, tmp_path):
    table = tomllib.loads(job_text(rounds=2))
    report = api.simulate(table, pump_logs, out=tmp_path / "out", compare=True, processes=1)
    page = Visitor(browser, "")
    page.use_a_phone()
    browser.get(f"file://{report.page}")
    shown = """return [...document.querySelectorAll(".reading")]
        .filter((e) => getComputedStyle(e).visibility === "visible").map((e) => e.textContent)"""
    assert page.script(shown) == []

    page.tap(".mark")

    page.until(lambda: [each[:8] for each in page.script(shown)] == ["Round 1:"])
    assert page.script("return document.querySelector('.compared').scrollWidth") < 360


def test_jobs_models_labels_keys_and_forgetting(browser, processes, pump_logs, tmp_path):
    first = job_text(rounds=2, devices=2) + "[release]\nstages = []\n"
    (job := tmp_path / "job.toml").write_text(first)
    token = serve(processes, job)
    agents = [processes.agent(f"pump-{at}", pump_logs / f"pump-{at}", token) for at in range(3)]
    console = Console(processes)
    page = Visitor(browser, console.url)
    page.visit(f"token={console.token}")
    page.sees("At the gate")
    page.sees("No labels have come since its release")

    def hand_over(name, content, verb):
        (path := tmp_path / name).write_bytes(content)
        browser.find_element("name", "file").send_keys(str(path))
        page.click(verb, "//dialog")

    def answered(words):
        page.sees(words, "dialog")
        page.click("Close", "//dialog")

    page.click("Jobs", "//nav")
    page.click("Apply a job")
    hand_over("bad.toml", first.replace("window", "widow").encode(), "Apply")
    page.sees('Did you mean "window"?', "dialog")
    browser.find_element("name", "option").click()
    hand_over("wider.toml", first.replace("logistic", "mlp").encode(), "Apply")
    page.sees("Carried over: 0%", "dialog")
    assert processes.status.revision == 1
    browser.find_element("name", "option").click()
    page.click("Apply", "//dialog")
    page.until(lambda: "Carried over" not in page.text("dialog"))
    answered("pumps, revision 2")
    page.sees('"logistic" -> "mlp"', ".columns")
    page.click("Apply a job")
    hand_over("other.toml", first.replace('"pumps"', f'"{NAME}"').encode(), "Apply")
    answered("it is added to the fleet")
    page.until(lambda: page.text("td.corner").lower().split() == ["done", "done"])

    # Each action goes to the job in its own row, and each page to the job that is chosen.
    row = "//tr[contains(., '<b>')]"
    page.click("Propose a model", row)
    hand_over("mean.onnx", nearest_mean_model(STATES), "Propose")
    answered("mean.onnx goes to the gate, as release 2")
    page.click("Send labels", row)
    hand_over("orders.csv", b"Asset;From;To;Fault\nPUMP-1;1;5;run\n", "Send")
    answered("1 device")
    page.click(NAME, "//tbody")
    page.sees(NAME, "h1")
    page.click("Releases", "//nav")
    page.sees("It passed the gate: accuracy", "tbody tr:first-child")
    assert "mean.onnx" in page.text("tbody") and "pump" not in page.text("main b")
    page.click("pumps", "//nav")
    page.until(lambda: "mean.onnx" not in page.text("tbody"))

    page.click("Jobs", "//nav")
    page.click("Rotate keys")
    page.click("Rotate keys", "//dialog")
    answered("The keys are at version 1")
    page.click("Retire", row)
    page.click("Retire", "//dialog")
    processes.until(lambda: len([*tmp_path.glob("pump-*/jobs/*/model.onnx")]) == 3)
    page.click("Devices", "//nav")
    page.click("pump-2")
    page.sees("Last prediction")
    page.click("Forget")
    page.click("Forget", "//dialog")
    answered("only a new job starts without that")
    assert agents[2].wait(60) == 0 and not (tmp_path / "pump-2" / "model.onnx").exists()
    page.click("Audit", "//nav")
    done = ["Forget", "Retire", "Keys", "Label", "Propose"]
    page.until(lambda: page.text("td.lead").splitlines()[:5] == done)
    page.use_a_phone()
    page.click("Jobs", "//nav")
    page.sees("Every key")
    assert page.script("return document.documentElement.scrollWidth") <= 360
    buttons = browser.find_elements("css selector", "td button")
    assert max(each.rect["x"] + each.rect["width"] for each in buttons) <= 360
