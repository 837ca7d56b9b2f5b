"""The console in headless Chromium, against a live fleet of real processes."""

import pytest
from selenium.common import StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from support.console import Console, chromium
from support.logs import job_text
from support.processes import wait_for

HTML = "<img src=x onerror=document.title='owned'>"
NAME = "<b>pump</b>/../?#&"
SETTINGS = "release.every=2", "release.stages=[]", "train.interval=0.5"


class Visitor:
    def __init__(self, browser, url):
        self.browser, self.url = browser, url

    def visit(self, place):
        self.browser.get(f"{self.url}/#{place}")

    def script(self, source, *arguments):
        return self.browser.execute_script(source, *arguments)

    def text(self, selector="body"):
        source = "return [...document.querySelectorAll(arguments[0])].map((e) => e.innerText)"
        return "\n".join(self.script(source, selector))

    def until(self, condition):
        return wait_for(condition, 60, self.text)

    def sees(self, words, selector="main"):
        self.until(lambda: words in self.text(selector))

    def click(self, label, within=""):
        def clicked():
            path = f'{within}//*[self::a or self::button][normalize-space()="{label}"]'
            try:
                return any(
                    each.click() is None for each in self.browser.find_elements("xpath", path)
                )
            except StaleElementReferenceException:
                return False

        self.until(clicked)

    def type(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def tab_to(self, words):
        about = "const e = document.activeElement; return e.ariaLabel ?? e.innerText"
        assert any(self.type(Keys.TAB) or self.script(about).startswith(words) for _ in range(40))

    def points(self):
        """How many each chart's line has."""
        source = (
            "return [...document.querySelectorAll('path.line')].map((e) => e.getAttribute('d'))"
        )
        return [line.count("L") + 1 for line in self.script(source)]


@pytest.fixture
def browser(tmp_path):
    with chromium(tmp_path) as started:
        yield started


def test_an_operator_watches_and_steers_a_live_fleet(browser, processes, pump_logs, tmp_path):
    job = tmp_path / "job.toml"
    job.write_text(job_text(rounds=0, devices=2))
    token = processes.serve(
        job, *(f"--set={each}" for each in (*SETTINGS, "release.approval=true"))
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
    phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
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
