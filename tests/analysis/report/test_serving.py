"""`trainprobe report --serve`, on finished and live runs."""

import base64
import math
import shutil
import threading
import time
import urllib.error
import urllib.request

import numpy as np
import pytest
import torch
from browser import assert_quiet, open_page, settle
from generated import generate, name_of
from report_page import rms, served
from selenium.webdriver import ActionChains
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait
from torch_runs import mlp, record, train

import trainprobe
from trainprobe.analysis.report import live
from trainprobe.analysis.report.live import LiveReport
from trainprobe.exporters.store import journal, store


def test_the_server_reads_exact_rows_as_the_reader_zooms(view, out):
    with served(generate(out, 1500, 100, ranks=2)) as url:
        open_page(view.driver, url)
        Select(view("#track")[0]).select_by_visible_text("rank 1"), settle(view.driver)
        view.click("#list button", name_of(5))
        WebDriverWait(view.driver, 20).until(lambda _: view.texts("#chosen") == [name_of(5)])
        assert view.points("#history", "Gradient RMS") == pytest.approx(rms(out, name_of(5), rank=1))
        view.zoom(700, 720)
        assert view.plot("#layers")[0]["x"] == [step - 0.5 for step in range(700, 722)]
        with pytest.raises(urllib.error.HTTPError, match="404"):
            urllib.request.urlopen(f"{url.rsplit('/', 2)[0]}/guess/outline")
        view.leave()


def test_the_server_follows_a_live_run(view, out):
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
    with trainprobe.attach(model, optimizer, out=out) as probe, served(out) as url:
        open_page(view.driver, url)
        assert view.texts(".finding") == ["The run has no step yet."]
        train(model, optimizer, 4)
        model[0].weight.data[0, 0] = math.nan
        train(model, optimizer, 1), probe.stop()
        WebDriverWait(view.driver, 30).until(lambda _: "error · nonfinite" in view.texts("#findings b"))
        settle(view.driver)
        assert list(view.points("#training", "Loss")) == [0, 1, 2, 3, 4]
        view.leave()


def test_a_refresh_keeps_the_tooltip_the_focus_and_a_drag_and_news_shows_anywhere(view, out):
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.01)

    def more_steps(count=2):
        version = view.js("data.version")
        train(model, optimizer, count), probe.flush()
        return version

    with trainprobe.attach(model, optimizer, out=out) as probe:
        train(model, optimizer, 40), probe.flush()
        with served(out) as url:
            open_page(view.driver, url)
            view("#search")[0].send_keys("wei"), settle(view.driver)
            view.point_at("#layers").pause(0.3).perform()
            assert view.js("$$('#layers .hovertext').length") == 1
            more_steps()
            view.wait_for(lambda: len(view.points("#training", "Loss")) == 42)
            settle(view.driver)
            assert view.js("[$$('#layers .hovertext').length, document.activeElement.id]") == [1, "search"]

            view.point_at("#training", 0.25).click_and_hold().move_by_offset(60, 0).perform()
            more_steps()
            ActionChains(view.driver).pause(3.5).move_by_offset(40, 0).release().pause(0.5).perform()
            dragged = 42 * 100 / view.plot("#training", part="steps.width")
            assert view.js("spanOf(track())") == pytest.approx([10, 10 + dragged], abs=1)

            view.js("scrollTo(0, document.body.scrollHeight)")
            model[0].weight.data[0, 0] = math.nan
            more_steps(1)
            view.wait_for(lambda: "New: nonfinite" in view.texts("#alerts b"))
            assert view.js("$('#alerts').getBoundingClientRect().top < innerHeight && scrollY > 0")
            assert view.driver.title.startswith("(1)")
            assert_quiet(view.driver)
    view.wait_for(lambda: view.texts("#notice") == ["The page is out of date: its server does not answer."])
    view.click("#list button", "3.weight")
    assert (view.texts("#chosen"), view("#history"), view.texts("#tensors .finding")) == (
        ["3.weight"],
        [],
        ["This could not be loaded."],
    )
    open_page(view.driver, None)


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_refreshes_read_each_frame_once_and_add_up_to_the_whole_run(out, monkeypatch, kind):
    monkeypatch.setattr(store, "FIRST_PART_S", 0.3)
    read, frames_from = [], journal.frames_from

    def counting(path, offset, wanted):
        for tables, end in frames_from(path, offset, wanted):
            read.extend([(path, end)] * (threading.current_thread() is threading.main_thread() and "signals" in tables))
            yield tables, end

    def answers(report):
        outline = report.outline()["runs"][0]
        return report.curves(0, None), report.grid(0, None), [outline[key] for key in ("steps", "fields", "losses")]

    monkeypatch.setattr(journal, "frames_from", counting)
    optimizer = torch.optim.Adam((model := mlp()).parameters())
    with trainprobe.attach(model, optimizer, out=out, format=kind) as probe:
        train(model, optimizer, 3), probe.flush()
        report = LiveReport([trainprobe.load(out)])
        read.clear()
        for turn in range(12):
            answers(report)
            probe.log(late=turn)
            train(model, optimizer, 3), probe.flush(), time.sleep(0.05)
    followed = answers(report)
    assert len(list(out.rglob(f"signals/*/*.{kind}"))) > 1
    assert 0 < len(read) == len(set(read))
    assert followed == answers(LiveReport([trainprobe.load(out)]))


def test_a_growing_grid_stays_small_and_keeps_each_largest_value(out, monkeypatch):
    monkeypatch.setattr(live, "_GRID_BYTES", 3000)
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.01)
    with trainprobe.attach(model, optimizer, out=out, rules=False) as probe:
        train(model, optimizer, 1), probe.flush()
        report = LiveReport([trainprobe.load(out)])
        for _ in range(15):
            train(model, optimizer, 17), probe.flush()
            report.outline()
            grid = report.grid(0, None)["grid"]
    firsts, lasts, values = (
        np.frombuffer(base64.b64decode(text), kind)
        for kind, text in (grid["firsts"], grid["lasts"], grid["layers"]["grad"]["values"])
    )
    stored = list(rms(out, "0.weight").values())
    assert (firsts[0], lasts[-1], firsts[1:].tolist(), len(firsts) < 50) == (0, 255, (lasts[:-1] + 1).tolist(), True)
    assert values[: len(firsts)] == pytest.approx(
        [max(stored[int(a) : int(b) + 1]) for a, b in zip(firsts, lasts, strict=True)]
    )


def test_a_folder_that_is_cleared_and_filled_again_shows_the_new_run(out):
    report = LiveReport([record(out, 9)])
    assert report.outline()["runs"][0]["steps"] == 9
    shutil.rmtree(out), record(out, 4)
    assert report.outline()["runs"][0]["steps"] == 4
