import os

import pytest
from browser import assert_quiet, chromium
from report_page import Page


@pytest.fixture(scope="module")
def driver():
    with chromium() as running:
        yield running


@pytest.fixture
def view(driver, request):
    yield Page(driver)
    assert_quiet(driver)
    if folder := os.environ.get("SCREENSHOTS"):
        driver.set_window_size(1366, min(driver.execute_script("return document.body.scrollHeight") + 200, 4000))
        driver.execute_async_script("scrollTo(0, 0); setTimeout(arguments[0], 1000)")
        driver.save_screenshot(f"{folder}/{request.node.name[5:30]}.png")
        driver.set_window_size(1366, 1000)
