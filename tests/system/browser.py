"""Headless Chromium, driven through chromedriver's WebDriver API."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

from tests.servers import Endpoint, free_port, wait_until

FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-dev-shm-usage"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
ENTER, SHIFT = "\ue007", "\ue008"  # a second SHIFT lets go of it


class Browser:
    def __init__(self, session):
        self._session = session

    def command(self, path, body=None):
        return self._session.ok(path, body)["value"]

    def run(self, script, *arguments):
        return self.command("/execute/sync", {"script": script, "args": arguments})

    def devtools(self, name, **parameters):
        return self.command("/goog/cdp/execute", {"cmd": name, "params": parameters})

    def texts(self, selector):
        """Of the matching elements that can be seen."""
        found = "[...document.querySelectorAll(arguments[0])]"
        return self.run(f"return {found}.filter(e => e.checkVisibility()).map(e => e.textContent)", selector)

    def type(self, selector, text):
        [element] = self.command("/element", {"using": "css selector", "value": selector}).values()
        self.command(f"/element/{element}/value", {"text": text})

    def resize(self, width, height):
        self.devtools(
            "Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False
        )

    def take_console(self):
        return [entry["message"] for entry in self.command("/se/log", {"type": "browser"})]

    def take_requested_urls(self):
        log = self.command("/se/log", {"type": "performance"})
        events = [json.loads(entry["message"])["message"] for entry in log]
        return [event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"]


@contextmanager
def chromium():
    binary, driver_binary, port = shutil.which("chromium"), shutil.which("chromedriver"), free_port()
    assert binary and driver_binary, "install chromium and chromium-driver, as `make test-system` does"
    flags = [*FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])]  # as root it will not start otherwise
    capabilities = {
        "goog:chromeOptions": {"binary": binary, "args": flags},
        "goog:loggingPrefs": {"browser": "WARNING", "performance": "ALL"},
    }
    driver = Endpoint(f"http://127.0.0.1:{port}")

    def is_listening():
        try:
            return driver.ok("/status")
        except OSError:
            return False

    with subprocess.Popen([driver_binary, f"--port={port}"], stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(is_listening, 60)
            created = driver.ok("/session", {"capabilities": {"alwaysMatch": capabilities}})["value"]
            session = Endpoint(f"{driver.url}/session/{created['sessionId']}")
            try:
                yield Browser(session)
            finally:
                session.call("", method="DELETE")
        finally:
            process.terminate()
