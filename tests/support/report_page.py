"""Reading and working the report's page in a browser."""

import contextlib
import threading
from pathlib import Path

import numpy as np
import pytest
from browser import assert_quiet, open_page, settle
from selenium.webdriver import ActionChains
from selenium.webdriver.support.wait import WebDriverWait

import trainprobe
from trainprobe.analysis.report import data, page
from trainprobe.analysis.report.server import ReportServer


class Page:
    def __init__(self, driver):
        self.driver = driver

    def open(self, *runs):
        Path("report.html").write_text(page.render(data.build(*map(trainprobe.load, runs))), "utf-8")
        open_page(self.driver, Path("report.html"))

    def __call__(self, selector):
        return self.driver.execute_script(
            "return [...document.querySelectorAll(arguments[0])].filter(e => e.offsetParent)", selector
        )

    def texts(self, selector):
        return self.driver.execute_script("return arguments[0].map(e => e.textContent)", self(selector))

    def click(self, selector, text=""):
        element = self(selector)[[text in one for one in self.texts(selector)].index(True)]
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
        element.click(), settle(self.driver)

    def plot(self, selector, title=None, part="data"):
        at = 0 if title is None else self.texts(f"{selector} .card h3").index(title)
        return self.driver.execute_script(f"return arguments[0].{part}", self(f"{selector} .js-plotly-plot")[at])

    def points(self, selector, title, line=0):
        trace = self.plot(selector, title)[line]
        return dict(zip(trace["x"], trace["y"], strict=True))

    def zoom(self, first, last):
        for field, value in zip(self("#span input"), (first, last), strict=True):
            field.clear(), field.send_keys(str(value))
        self.click("#span button")

    def js(self, expression, *arguments):
        return self.driver.execute_script(f"return {expression}", *arguments)

    def point_at(self, selector, share=0.5):
        """Return actions that start with the pointer that far along the chart's steps."""
        area = self.driver.find_element("css selector", f"{selector} .nsewdrag")
        self.js("arguments[0].scrollIntoView({block: 'center'})", area)
        return ActionChains(self.driver).move_to_element_with_offset(area, int((share - 0.5) * area.size["width"]), 0)

    def wait_for(self, condition):
        WebDriverWait(self.driver, 60, 0.1).until(lambda _: condition())

    def leave(self):
        """Check the console, and close the page so that it asks its server no more."""
        assert_quiet(self.driver)
        open_page(self.driver, None)


def rms(run, name, scope="grad", **where):
    rows = trainprobe.load(run).stats(scope, name, **where)
    return dict(zip(rows.step.tolist(), (rows.norm / np.sqrt(rows.numel)).tolist(), strict=True))


def assert_stored(points, stored):
    assert points
    assert points == pytest.approx({step: stored[step] for step in points}, rel=1e-7)


@contextlib.contextmanager
def served(*runs):
    with ReportServer(list(map(trainprobe.load, runs)), 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.url
        server.shutdown()
