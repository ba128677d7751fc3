"""The report as a page to work in: overlays, the address, words on the layers, and sweeps."""

from pathlib import Path

import numpy as np
import pytest
import torch
from browser import open_page, settle
from generated import generate, name_of
from report_page import assert_stored, rms
from selenium.webdriver.common.keys import Keys
from sweeps import sweep
from torch import nn
from torch_runs import command, mlp, record, train

import trainprobe


def test_two_runs_that_part_lie_on_one_chart_under_no_green_verdict(view, tmp_path):
    for name in "ab":
        optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.01)
        with trainprobe.attach(model, optimizer, out=tmp_path / name, rules=False):
            train(model, optimizer, 50)
            optimizer.param_groups[0]["lr"] *= 1 + (name == "b")
            train(model, optimizer, 30)
    view.open(tmp_path / "a", tmp_path / "b")
    assert ("part at step 50" in view.texts(".finding")[0], view(".finding.sound")) == (True, [])
    for line, name in enumerate("ab"):
        assert view.points("#history", "Gradient RMS", line) == pytest.approx(
            rms(tmp_path / name, view.texts("#chosen")[0])
        )


def test_any_ranks_and_tensors_share_a_chart_and_the_address_holds_the_view(view, out):
    view.open(generate(out, 200, 20, ranks=8))
    view.click("#lines summary"), view.click("#lines label", "rank 5")
    assert (len(view.plot("#training", "Loss")), view.texts("#training .legend span")) == (2, ["rank 0", "rank 5"])
    view.click("h1"), view.click("#list button", name_of(3))
    view.js("$$('#list input')[7].click()"), settle(view.driver)
    assert view.texts("#tensors .legend span") == [f"{name_of(i)}, rank {rank}" for rank in (0, 5) for i in (3, 7)]
    assert_stored(view.points("#history", "Gradient RMS", 3), rms(out, name_of(7), rank=5))
    view.zoom(20, 120), view.click("#layers .tabs button", "v RMS"), view.click("#theme")
    view.click("#training .bar button", "log"), view.click("#training .bar button", "enlarge")
    view("#smooth")[0].send_keys(Keys.RIGHT * 4), settle(view.driver)

    def seen():
        layout = view.plot("#training", "Loss", "layout")
        texts = view.texts("#chosen, .legend span, .tabs [aria-pressed=true]")
        theme = view.js("getComputedStyle(document.body).backgroundColor")
        return (
            layout["yaxis"]["type"],
            layout["xaxis"]["range"],
            layout["width"] > 1000,
            theme,
            texts,
            view.plot("#training", "Loss"),
        )

    before = seen()
    assert before[:4] == ("log", [19.5, 120.5], True, "rgb(17, 21, 27)")
    assert before[-1][2]["y"] == pytest.approx(trainprobe.load(out).steps(rank=0).loss.ewm(alpha=0.1).mean().tolist())
    view.driver.refresh(), settle(view.driver)
    assert seen() == before
    view.driver.back(), settle(view.driver)
    assert seen()[:3] == ("log", [19.5, 120.5], False)
    view.driver.forward(), settle(view.driver)
    open_page(view.driver, view.driver.current_url)
    assert seen() == before


def test_the_cursor_is_shared_and_a_wrong_address_does_no_harm(view, out):
    view.open(generate(out, 101, 4))
    view.point_at("#training", 0.5).pause(0.2).perform()
    assert len(view(".cursor")) == len(view(".js-plotly-plot"))
    loss = trainprobe.load(out).steps().loss[50]
    assert view.texts("#training .readout")[0] == f"step 50{loss:.4g}"
    open_page(
        view.driver,
        f"{view.driver.current_url}#track=9.9&line=x&span=a&step=b&tensor=c&fold=d&layer=e&smooth=f&section=g",
    )
    assert (len(view.texts("#chosen")), view("#notice")) == (1, [])


def test_words_say_which_layers_learn_and_a_dead_one_stands_out_in_its_fold(view, out):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(30)]
    model = nn.ModuleDict({"blocks": nn.ModuleList(blocks)})
    rates = {"blocks.3.0.weight": 1e-2, "blocks.7.2.weight": 1e-5}
    groups = [{"params": [own], "lr": rates.get(name, 1e-3)} for name, own in model.named_parameters()]
    optimizer = torch.optim.AdamW(groups)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    blocks[5][0].weight.register_hook(torch.zeros_like)
    with trainprobe.attach(model, optimizer, out=out, rules=False):
        for _ in range(40):
            sum((block(torch.randn(16, 8)) - 3).square().mean() for block in blocks).backward()
            optimizer.step(), optimizer.zero_grad(), schedule.step()
    view.open(out)
    assert view.texts("#layers .words code")[:3] == ["blocks.5.0.weight", *rates]
    assert view.texts("#layers .remarks span")[5] == "1 not learning"
    cells = view.plot("#layers")[0]
    assert all(".weight" in text for row in cells["text"] for text in row)
    assert np.ptp(cells["z"][10]) < 0.5  # decades, while the schedule falls by 1.8
    view.click("#layers .tabs button", "Gradient")
    assert set(view.plot("#layers")[1]["z"][5]) == {0}
    assert view.plot("#layers")[1]["colorscale"][0][1] == view.js("themed('ink')")
    order = view.js("$$('section:not([hidden])').map(({id}) => id)")
    assert order.index("layers") < order.index("feed")


def test_a_sweep_says_which_run_is_healthiest_and_how_layers_scale(view, out):
    assert command("report", sweep(out), "--out", "sweep.html").returncode == 0
    open_page(view.driver, Path("sweep.html"))
    table = trainprobe.load_runs(out).table()
    assert view.texts("#runs b") == [table.run[table.last_loss[table.errors == 0].idxmin()]]
    assert (view.texts("#runs td:first-child")[len(table) - 1], "tags.width" in view.texts("#runs td")) == (
        "broken",
        True,
    )
    assert len([line for line in view.plot("#training", "Loss") if "line" in line]) == len(table)
    stored = trainprobe.load_runs(out).scaling().query("measure == 'update_ratio'")
    assert view.plot("#scaling", "Update ratio by width")[0]["y"] == pytest.approx(stored.iloc[0, 3:].tolist())


OVERLAPS = """
const meet = (a, b) => a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
const ticks = $$(".js-plotly-plot").flatMap((plot) => {
  const [frame, labels] = [plot.getBoundingClientRect(), [...plot.querySelectorAll(".xtick text, .ytick text")]];
  const boxes = labels.map((label) => label.getBoundingClientRect());
  const isCut = (box) => box.left < frame.left || box.right > frame.right;
  return labels.filter((_, at) => isCut(boxes[at]) || boxes.slice(0, at).some((box) => meet(box, boxes[at])));
});
const shown = $$("main *, header *").filter((element) => element.offsetParent && !element.closest("svg"));
const cut = shown.filter((element) => element.getBoundingClientRect().right > innerWidth);
return [...ticks, ...cut].map((element) => element.textContent.slice(0, 80));
"""


def test_a_long_run_at_three_widths_has_no_label_that_overlaps_or_is_cut(view, out):
    view.open(generate(out, 24_000, 3, spike=(15_000, 1)))
    points, losses = view.points("#training", "Loss"), trainprobe.load(out).steps().loss
    assert points.keys() >= {losses.idxmin(), losses.idxmax(), *range(14_500, 15_500)}
    assert_stored(points, dict(enumerate(losses)))
    assert view.points("#history", "Gradient RMS").keys() >= set(range(10_000, 20_000))
    for width, span in ((400, (0, 23_999)), (700, (14_996, 15_003)), (1366, (14_990, 15_040))):
        view.driver.execute_cdp_cmd(
            "Emulation.setDeviceMetricsOverride",
            {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False},
        )
        view.zoom(*span)
        view.wait_for(lambda: view.js("$$('.js-plotly-plot').every((plot) => plot.layout.width === plot.clientWidth)"))
        assert view.driver.execute_script(OVERLAPS) == []
    view.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_a_module_is_promised_no_distribution(view, out):
    view.open(record(out, monitors=["grad", "histogram", "activation"]).path)
    view.click("#list button", "module")
    assert (view.texts("#sampled"), view("#histograms .plot")) == ([""], [])


def test_a_network_that_has_died_as_a_whole_is_not_said_to_learn(view, out):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    with trainprobe.attach(model, optimizer, out=out, rules=False):
        for step in range(40):
            model[0].bias.data -= 100 * (step == 30)
            (model(torch.randn(8, 4)) - 1).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
    view.open(out)
    assert (view.texts("#layers .words code"), len(view("#layers .words li"))) == (["0.weight", "2.weight"], 1)
    assert "usual pace" not in view.texts("#layers .remarks span")
    view("#span input")[0].send_keys("5", Keys.ENTER), settle(view.driver)
    view.driver.back(), settle(view.driver)
    assert view.js("$$('#span input').map(({value}) => value)") == ["0", "39"]
