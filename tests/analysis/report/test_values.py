"""The page in a real browser, against the stored rows."""

import math
from pathlib import Path

import pytest
import torch
import warm
from browser import assert_quiet, open_page, settle
from generated import generate, name_of
from report_page import assert_stored, rms
from selenium.webdriver import ActionChains
from selenium.webdriver.support.select import Select
from torch import nn
from torch_runs import command, mlp, record, script, train

import trainprobe

MARKUP = '</script><img src=x onerror="document.title=1"><a href="http://127.0.0.1:9/">%{x}</a>{{data}}<!--'


def test_a_long_run_keeps_each_loss_and_each_step_near_a_finding(view, out):
    view.open(generate(out, 3000, 60, spike=(1777, 7), nan=(2501, 13)))
    assert view.texts("#findings b") == ["warning · grad_spike", "error · nonfinite"]
    assert view.points("#training", "Loss") == dict(enumerate(trainprobe.load(out).steps().loss))
    assert view.texts("#chosen") == [name_of(7)]
    assert_stored(points := view.points("#history", "Gradient RMS"), rms(out, name_of(7)))
    assert (max(points, key=points.get), points.keys() >= set(range(1777 - 250, 1777 + 250)), len(points) < 3000) == (
        1777,
        True,
        True,
    )
    view.click("#findings .finding.error a")
    assert (view.texts("#chosen"), view.plot("#history", "Gradient RMS")[-1]["x"]) == ([name_of(13)], [2501])
    view.zoom(1770, 1790)
    assert (
        view.plot("#layers", part="layout.xaxis.range")
        == view.plot("#training", part="layout.xaxis.range")
        == [1769.5, 1790.5]
    )


def test_a_large_model_is_folded_and_each_spike_is_drawn_and_named(view, out):
    spikes = [(30 + 9 * index, 7 + 100 * index) for index in range(10)]
    view.open(generate(out, 130, 1008, spikes=spikes))
    assert view.texts(".finding code") == [name_of(index) for _, index in spikes]
    assert sorted(view.plot("#layers")[2]["x"]) == [step for step, _ in spikes]
    assert len(view("#layers .labels button")) <= 48
    view.click("#layers .labels button", "blocks.99")
    view.click("#layers .labels button", name_of(1003))
    assert_stored(view.points("#history", "v RMS"), rms(out, name_of(1003), "exp_avg_sq"))
    area = view.driver.find_element("css selector", "#layers .nsewdrag")
    view.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", area)
    ActionChains(view.driver).move_to_element_with_offset(area, 0, area.size["height"] // 2 - 4).pause(
        0.3
    ).click().pause(0.6).perform()
    assert view.texts("#chosen") == [name_of(1007)]
    view("#search")[0].send_keys("PART3 blocks.77."), settle(view.driver)
    assert view.texts("#list button span") == [name_of(773)]
    view.click("#layers .trail button")


def test_a_resumed_run_shows_the_attempt_that_had_the_finding(view, out):
    for first, last in ((0, 60), (40, 70)):
        optimizer = torch.optim.SGD((model := mlp()).parameters(), 1e-3)
        with trainprobe.attach(
            model, optimizer, out=out, first_step=first, rules={"*": False, "loss_spike": True}
        ) as probe:
            for step in range(first, last):
                train(model, optimizer, 1)
                probe.log(loss=431.0 if (first, step) == (0, 50) else 0.78 + step % 3 / 100)
    view.open(out)
    assert [view.points("#training", "Loss", line)[50] for line in (0, 1)] == [431, 0.8]
    assert (40, "attempt 1") in [
        (one["x0"], one.get("label", {}).get("text")) for one in view.plot("#training", part="layout.shapes")
    ]
    for attempt in (0, 1):
        assert view.texts("#tensors h2") == [f"Tensors of attempt {attempt}"]
        assert view.points("#history", "Gradient RMS") == pytest.approx(
            rms(out, view.texts("#chosen")[0], attempt=attempt)
        )
        Select(view("#track")[0]).select_by_index(1), settle(view.driver)


def test_two_optimizers_long_names_and_many_curves(view, out):
    names = [f"生成器.{'une_très_longue_couche_' * 6}{index}" for index in range(2)]
    first, second = ({name: nn.Parameter(torch.ones(4, 4)) for name in some} for some in (names, ["judge"]))
    optimizers = {"G": torch.optim.SGD(first.values(), 1e-7), "D": torch.optim.SGD(second.values(), 0.1)}
    with trainprobe.attach(first | second, optimizers, out=out, rules=False) as probe:
        for step in range(30):
            for label in "DG" if step % 3 == 0 else "D":
                sum(one.square().sum() for one in (first if label == "G" else second).values()).backward()
                optimizers[label].step(), optimizers[label].zero_grad()
                probe.log({f"curve {index}": step for index in range(26 * (label == "D"))})
    view.open(out)
    assert {f"curve {index}, optimizer D" for index in range(26)} <= set(view.texts("#training .card h3"))
    assert [len(view.points("#training", f"Loss, optimizer {label}")) for label in "DG"] == [30, 10]
    Select(view("#track")[0]).select_by_visible_text("optimizer G"), settle(view.driver)
    assert view.texts("#layers .labels button") == names
    view("#search")[0].send_keys("生成器 TRÈS couche_1")
    assert view.texts("#list button span") == names[1:]
    low, high = view.plot("#history", "Weight RMS", "layout.yaxis.range")
    assert high - low > 0.001  # its values differ only by rounding
    view.click("nav a", "Layers")
    assert (
        view.driver.execute_script(
            "return $('#layers h2').getBoundingClientRect().top - $('header').getBoundingClientRect().bottom"
        )
        > 0
    )


def test_distributions_dead_units_the_data_and_incidents(view, out):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 40), nn.ReLU(), nn.Linear(40, 3))
    model[0].weight.data[:10], model[0].bias.data[:10] = 0, -1
    optimizer, monitors = (
        torch.optim.SGD(model.parameters(), 0.05),
        ["param", "grad", "data", "loss", "activation", "histogram"],
    )
    with trainprobe.attach(model, optimizer, out=out, monitors=monitors, bad_step="skip"):
        for step in range(120):
            x = torch.randn(32, 6) + (math.nan if step == 119 else step / 100)
            nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
            optimizer.step(), optimizer.zero_grad()
    view.open(out)
    view.click("#list button", "0.weight")
    weights, column = (
        model[0].weight.detach(),
        [row[100] for row in view.plot("#histograms", "Distribution of param_post")[0]["text"]],
    )
    counts, (row,) = (
        [int(text.split()[-3]) for text in column],
        trainprobe.load(out).histograms("param_post", "0.weight", 100).itertuples(),
    )
    middle = len(counts) // 2 - 1
    assert (sum(counts[:middle]), counts[middle], sum(counts), column[0][:8]) == (
        sum(row.negative),
        60,
        weights.numel(),
        "step 100",
    )
    assert view.points("#feed", "Mean of input")[50] == trainprobe.load(out).batches(50)["mean"][0]
    assert ("cross_entropy" in view.texts("#feed td"), view.texts("#incidents td")[3]) == (True, "119")
    view.click("#layers .tabs button", "dead")
    view.click("#layers .labels button", "1")
    units = trainprobe.load(out).units("1", 100).query("scope == 'output'")
    assert view.points("#history", "Share of dead units")[100] == pytest.approx(units.dead.item() / 40)
    assert units.dead.item() >= 10
    view.click("#list button", "0.weight")


def test_steps_with_no_distribution_are_left_blank(view, out):
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.01)
    with trainprobe.attach(model, optimizer, out=out) as probe:
        for monitors, steps in ((["grad", "histogram"], 4), (["grad"], 10), (["grad", "histogram"], 4)):
            probe.configure(monitors=monitors), train(model, optimizer, steps)
    view.open(out)
    cells = view.plot("#histograms")[0]
    assert (cells["x"][3:7], {row[4] for row in cells["z"]}) == ([2.5, 3.5, 13.5, 14.5], {None})


def test_two_runs_each_with_its_own_evidence(view, tmp_path):
    view.open(generate(tmp_path / "a", 40, 4), other := generate(tmp_path / "b", 40, 4, spike=(30, 2)))
    view.click("#findings a", "evidence")
    assert view.texts("#tensors h2") == ["Tensors of b"]
    assert view.points("#history", "Gradient RMS") == pytest.approx(rms(other, name_of(2)))
    assert "part at step 30" in view.texts("#findings .finding")[0]
    view.click("#comparison a")
    assert view.points("#history", "Gradient RMS") == pytest.approx(rms(tmp_path / "a", name_of(2)))


def test_names_stay_text(view):
    for folder, start in (("<b>a", 1.0), ("b", 2.0)):
        optimizer = torch.optim.Adam([weight := nn.Parameter(torch.full((5, 5), start))])
        with trainprobe.attach(
            {MARKUP: weight}, {MARKUP: optimizer}, out=folder, monitors=["param", "grad", "histogram"]
        ) as probe:
            for step in range(3):
                optimizer.zero_grad(), (weight.sum() / (2 - step)).backward(), optimizer.step()
                probe.log({MARKUP: step})
    view.open("<b>a", "b")
    assert (view.driver.title, view("img"), view("a[href^=http]"), view("svg a")) == ("<b>a · trainprobe", [], [], [])
    assert (view.texts("#chosen"), bool(view("#histograms .plot"))) == ([MARKUP], True)


def test_ranks_an_empty_run_and_one_with_only_histograms(view, tmp_path):
    view.open(record(tmp_path / "empty", 0).path)
    assert view.texts(".finding") == ["The run has no step yet."]
    assert_quiet(view.driver)
    view.open(record(tmp_path / "bins", monitors=["histogram"]).path)
    assert view("#histograms .plot")
    assert_quiet(view.driver)
    view.open(generate(tmp_path / "ranks", 30, 3, ranks=6))
    assert (len(view.plot("#ranks")[0]["z"]), view.texts(".finding")) == (6, ["No findings in 30 steps."])


def test_a_killed_run_of_mindspore_and_its_import(view, out):
    program = script(f"""
        import os, mindspore as ms, trainprobe
        model = ms.nn.Dense(4, 2)
        optimizer = ms.nn.Adam(model.trainable_params())
        gradient = ms.grad(lambda: model(ms.ops.ones((8, 4))).square().mean(), None, optimizer.parameters)
        probe = trainprobe.attach(model, optimizer, out={str(out)!r})
        for _ in range(5):
            optimizer(gradient())
        probe._session.flush()
        os.kill(os.getpid(), 9)
    """)
    assert warm.python(program).returncode == -9
    view.open(out)
    assert "killed" in view.texts("#facts")[0]
    assert view.points("#history", "Gradient RMS") == pytest.approx(rms(out, "weight"))
    assert command("export", out, "--format", "msprobe", "--out", "theirs").returncode == 0
    assert command("import", "theirs", "--out", "imported").returncode == 0
    view.open("imported")
    assert view.points("#history", "Gradient RMS") == pytest.approx(rms("imported", view.texts("#chosen")[0]))


def test_many_tensors_with_long_names_stay_under_ten_megabytes(view, out):
    generate(out, 60, 5000, nan=(50, 4000), name_of=lambda index: f"{index}.{'é<' * 100}")
    assert command("report", out, "--out", "big.html").returncode == 0
    assert Path("big.html").stat().st_size < 10e6
    open_page(view.driver, Path("big.html"))
    assert view.plot("#layers")[2]["x"] == [50]


def test_the_demos_fault_is_found_by_the_audit_and_shown(view, out):
    assert "audit_slope" in command("demo", "--fault", "audit_slope", "--steps", "4", "--out", out).stdout
    view.open(out)
    view.click("#findings a")
    assert (view.texts("#audit .finding")[0][:8], view.texts("#audit td")[0]) == ("1 failed", "slope")
