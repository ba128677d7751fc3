"""A real headless Chromium, kept off the network."""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

_QUIET = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"


@contextlib.contextmanager
def chromium():
    path = os.pathsep.join([os.environ["PATH"], str(Path(__file__).parents[2] / ".venv/browser/bin")])
    browser = shutil.which("chromium", path=path) or shutil.which("google-chrome")
    programs = browser, shutil.which("chromedriver", path=path)
    assert all(programs), "the report's tests need Chromium and its driver: run `make browser`"
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        as_root = ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        for flag in ["headless", "window-size=1366,1000", f"user-data-dir={profile}", *_QUIET.split(), *as_root]:
            options.add_argument(f"--{flag}")
        with webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver:
            yield driver


def open_page(driver, path):
    driver.get("about:blank"), driver.get_log("performance"), driver.get_log("browser")
    if path is None:
        return
    driver.get(path if isinstance(path, str) else path.absolute().as_uri())
    settle(driver)


def settle(driver):
    driver.execute_async_script("setTimeout(arguments[0], 50)")
    WebDriverWait(driver, 60, 0.05).until(lambda _: driver.execute_script("return document.body.ariaBusy == 'false'"))


def assert_quiet(driver):
    """No console error, and no request but for the page itself and its server."""
    errors = [entry["message"][:300] for entry in driver.get_log("browser") if entry["level"] == "SEVERE"]
    assert not errors, errors
    events = (json.loads(entry["message"])["message"] for entry in driver.get_log("performance"))
    sent = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    assert not [url for url in sent if not url.startswith(("data:", "blob:", driver.current_url.partition("#")[0]))]
