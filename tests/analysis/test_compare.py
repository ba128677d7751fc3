import json
from fnmatch import fnmatch

import pytest
import torch
import twins
import warm
from ranks import launch
from torch_runs import command, mlp, record
from twins import BUGS, train

import trainprobe


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return train(tmp_path_factory.mktemp("sound"))


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    launch(folder := tmp_path_factory.mktemp("fsdp"), 2, "twins", "under_fsdp")
    return folder / "under_fsdp"


@pytest.fixture(scope="module")
def ported(tmp_path_factory):
    done = warm.python(twins.__file__, folder := tmp_path_factory.mktemp("mindspore"))
    assert done.returncode == 0, done.stderr
    return folder


def assert_placed(result, bug):
    if bug is None:
        assert result.first is None
        assert result.steps == twins.STEPS
    else:
        step, name, scope = BUGS[bug]
        assert (result.first.step, result.first.scope) == (step, scope), result.first
        assert fnmatch(result.first.name, name), result.first
        assert result.spread[-1].differing > 0


@pytest.mark.parametrize("bug", [None, *BUGS])
@pytest.mark.parametrize("way", [{"dtype": torch.bfloat16}, {"autocast": True}], ids=["bf16", "autocast"])
def test_fp32_against_bf16(sound, out, way, bug):
    result = trainprobe.compare(sound, train(out, bug, **way))
    assert_placed(result, bug)
    assert result.tolerance == 0.05
    assert ("group_epsilons" in result.settings) == (bug == "epsilon")


@pytest.mark.parametrize("bug", [None, *BUGS])
def test_one_process_against_fsdp2(sound, sharded, bug):
    result = trainprobe.compare(sound, sharded / str(bug))
    assert_placed(result, bug)
    assert (result.settings["world_size"], result.unmatched) == ((1, 2), [])


@pytest.mark.parametrize("bug", [None, *BUGS])
def test_pytorch_against_mindspore(sound, ported, bug):
    assert_placed(result := trainprobe.compare(sound, ported / str(bug), names=twins.NAMES), bug)
    assert result.unmatched == []


def test_without_a_map_the_values_pair_the_tensors_on_mindspore(sound, ported):
    result = trainprobe.compare(sound, ported / "None")
    assert (result.paired["blocks.0.attn.qkv.weight"], result.unmatched) == ("blocks.0.qkv.weight", [])


def test_clipping_does_not_hide_the_layer(tmp_path):
    assert_placed(
        trainprobe.compare(*(train(tmp_path / str(bug), bug, clip=0.01) for bug in (None, "backward"))), "backward"
    )


def test_activations_place_it_closer(tmp_path):
    runs = (train(tmp_path / str(bug), bug, monitors=["grad", "activation"]) for bug in (None, "backward"))
    first = trainprobe.compare(*runs).first
    assert (first.step, first.name, first.scope, first.micro_step) == (3, "blocks.1.mlp.fc1", "grad_input", 0)


def test_exact_finds_another_order_of_sums_and_a_baseline_allows_for_it(sound, sharded, tmp_path):
    assert trainprobe.compare(sound, train(tmp_path / "same"), exact=True).agree
    first, second = (train(tmp_path / str(jitter), jitter=jitter) for jitter in (1, 2))
    for other in (first, sharded / "None"):
        result = trainprobe.compare(sound, other, exact=True)
        assert (result.first.step, result.first.scope) == (0, "grad")
    assert_placed(trainprobe.compare(sound, first, baseline=second), None)
    assert_placed(trainprobe.compare(sound, train(tmp_path / "bug", "backward"), baseline=second), "backward")


def test_other_schedules_meet_in_their_common_steps(sound, out):
    result = trainprobe.compare(sound, train(out, "backward", start=1, every=3))
    assert (result.first.step, result.steps) == (4, 3)
    assert "5 steps from 0 to 6" in result.unmatched[0].reason


def test_the_command(sound, tmp_path):
    done = command("compare", sound, train(tmp_path / "b", "backward"), "--json")
    assert (done.returncode, json.loads(done.stdout)["first"]["step"]) == (1, 3)
    done = command("compare", sound, tmp_path / "b")
    assert "part at step 3, in grad of blocks.1.mlp.fc1" in done.stdout
    done = command("compare", sound, sound, "--json", "--exact")
    assert (done.returncode, json.loads(done.stdout)["first"]) == (0, None)
    done = command("compare", sound, record(tmp_path / "other").path)
    assert (done.returncode, "nothing in common: no name is in both" in done.stderr) == (2, True)


def small(out, groups=("*",), scale=1, clip=None, drop=False, micro_batches=1, monitors=None, **constants):
    """`scale` is put on the gradient of 0.weight, and `drop` takes that away at step 2."""
    model = mlp()
    named = dict(model.named_parameters())
    optimizers = [torch.optim.AdamW([p for n, p in named.items() if fnmatch(n, g)], **constants) for g in groups]
    with trainprobe.attach(
        model, optimizers, out=out, rules=False, monitors=monitors or ["param", "grad", "optimizer"]
    ):
        for step, batch in enumerate(torch.randn(4, 32, 6)):
            for part in batch.chunk(micro_batches):
                hidden = model[0](part)
                hidden.register_hook(lambda gradient: gradient * scale)
                (model[1:](hidden).square().mean() / micro_batches).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            if drop and step == 2:
                named["0.weight"].grad = None
            for optimizer in optimizers:
                optimizer.step(), optimizer.zero_grad()
    return out


SPLIT = {"groups": ["*weight", "*bias"]}


@pytest.mark.parametrize(
    ("a", "b", "exact", "expected"),
    [
        ({}, SPLIT, True, None),
        (SPLIT, {"groups": ["3*", "0*"], "scale": 2}, False, (0, "0.bias", "grad", "norm")),
        (SPLIT, SPLIT | {"lr": 1.02e-3}, False, (0, "0.weight", "param_post", "update_norm")),
        ({}, {"weight_decay": 0.1}, False, (0, "0.weight", "param_post", "*norm*")),
        ({}, {"eps": 1e-4}, False, (0, "0.weight", "param_post", "*update*")),
        ({"clip": 0.01}, {"clip": 0.01, "scale": 5}, True, (0, "0.bias", "grad", "*")),
        ({"clip": 0.01}, {"clip": 0.02}, False, (0, "3.bias", "grad", "clip_factor")),
        ({}, {"clip": 0.02}, False, (0, "3.bias", "grad", "clip_factor")),
        ({}, {"drop": True}, False, (2, "0.weight", "grad", "numel")),
        ({"drop": True, "monitors": ["grad"]}, {"monitors": ["grad"]}, True, (2, "0.weight", "grad", "numel")),
        ({"monitors": ["grad", "local_grad"]}, {"monitors": ["grad", "local_grad"], "micro_batches": 4}, False, None),
    ],
)
def test_optimizers_clipping_and_lost_gradients(tmp_path, a, b, exact, expected):
    result = trainprobe.compare(small(tmp_path / "a", **a), small(tmp_path / "b", **b), exact=exact)
    if expected is None:
        assert (result.first, "Not compared" in result.headline) == (None, "micro_batches" in b)
    else:
        assert (result.first.step, result.first.name, result.first.scope) == expected[:3]
        assert fnmatch(result.first.statistic, expected[3])


def fed(out, change=lambda step, x, y: (x, y), halves=1):
    model, generator = mlp().eval(), torch.Generator().manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with trainprobe.attach(model, optimizer, out=out):
        for step in range(5):
            x, y = change(step, torch.randn(16, 6, generator=generator), torch.randint(3, (16,), generator=generator))
            optimizer.zero_grad()
            for inputs, labels in zip(x.chunk(halves), y.chunk(halves), strict=True):
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    return out


def test_other_batches_are_named_as_the_reason(tmp_path):
    a = fed(tmp_path / "a")
    result = trainprobe.compare(a, fed(tmp_path / "b", lambda step, x, y: (x + (step == 3), y)))
    assert result.headline.endswith("They were fed different batches: 'input' differs first at step 3.")
    other = trainprobe.compare(a, fed(tmp_path / "c", lambda step, x, y: (x, y * (step < 2)))).other_batch
    assert (other.step, other.field) == (2, "labels")
    result = trainprobe.compare(a, fed(tmp_path / "d", lambda step, x, y: (x.flip(0), y.flip(0)), halves=2))
    assert (result.agree, result.other_batch) == (False, None)


def test_the_summary_has_the_data_and_the_loss(out):
    shown = json.loads(command("summary", fed(out), "--json").stdout)
    generator = torch.Generator().manual_seed(0)
    x = (
        torch.cat(
            [
                (torch.randn(16, 6, generator=generator), torch.randint(3, (16,), generator=generator))[0]
                for _ in range(5)
            ]
        )
        .double()
        .numpy()
    )
    (field,), (loss,) = shown["fields"], shown["losses"]
    assert [field[key] for key in ("batches", "max", "mean", "deviation")] == pytest.approx(
        [5, x.max(), x.mean(), x.std()], abs=1e-5
    )
    assert (loss["kind"], loss["passes"], loss["counted"]) == ("cross_entropy", 5, 16)
    assert "cross_entropy" in command("summary", out).stdout


def normed(out, steps=4, slips_at=None, tracks=True):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 8, False), torch.nn.BatchNorm1d(8, track_running_stats=tracks))
    optimizer, means = torch.optim.SGD(model.parameters(), 0.1), []
    with trainprobe.attach(model, optimizer, out=out, rules=False):
        for step in range(steps):
            model[0].weight.data *= 1 + 1e-6 * (step == slips_at)
            (model(torch.randn(16, 6) + 1) - torch.randn(16, 8)).square().mean().backward()
            optimizer.param_groups[0]["lr"] = 0.2 if slips_at and step > slips_at + 3 else 0.1
            optimizer.step(), optimizer.zero_grad()
            means += [model[1].running_mean.double().mean().item()] if tracks else []
    return means


def test_buffers_are_recorded_and_one_that_a_side_lacks_never_agrees(tmp_path):
    means, _ = normed(tmp_path / "a"), normed(tmp_path / "b", tracks=False)
    run = trainprobe.load(tmp_path / "a")
    assert run.buffers("1.running_mean")["mean"].tolist() == pytest.approx(means, rel=1e-5)
    assert "1.running_mean" not in set(run.stats().name)
    result = trainprobe.compare(run, tmp_path / "b")
    assert (result.one_sided["1.running_var"], "agree" in result.headline) == ("first", False)


def test_the_last_identical_step_is_given(tmp_path):
    normed(tmp_path / "a", 12), normed(tmp_path / "b", 12, slips_at=5)
    result = trainprobe.compare(tmp_path / "a", tmp_path / "b")
    assert (result.last_identical_step, result.first.step, result.causes[0].kind) == (4, 9, "learning_rate")


def tied(out, ties=True, clears=True, passes=1, shift=0.0, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(9, 8), torch.nn.Tanh(), torch.nn.Linear(8, 9, False))
    model[2].weight = model[0].weight if ties else torch.nn.Parameter(model[0].weight.detach().clone())
    optimizer = torch.optim.Adam(model.parameters(), **options)
    with trainprobe.attach(model, optimizer, out=out, monitors="all", rules=False):
        for tokens in torch.randint(9, (3, 16)):
            for part in tokens.chunk(passes):
                loss = torch.nn.functional.cross_entropy(
                    model(part) * (1 + shift * (torch.arange(9) - 4)), (part + 1) % 9
                )
                (loss / passes).backward()
            optimizer.step(), clears and optimizer.zero_grad()
    return out


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ties": False}, "2.weight is tied to 0.weight in A, and not in B"),
        ({"clears": False}, "B adds its gradients to those of the step before"),
        ({"amsgrad": True}, "Only the second run has max_exp_avg_sq"),
        ({"passes": 2}, "The runs agree"),
        ({"passes": 2, "shift": 0.01}, "give both the same micro-batches"),
    ],
)
def test_faults_of_the_loop_are_named(tmp_path, change, words):
    assert words in trainprobe.compare(tied(tmp_path / "a"), tied(tmp_path / "b", **change)).headline


def test_a_weight_that_never_moves_in_bf16_is_no_agreement(tmp_path):
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.LayerNorm(32), torch.nn.Linear(32, 4)).to(dtype)
        optimizer = torch.optim.AdamW(model.parameters(), 5e-4)
        with trainprobe.attach(model, optimizer, out=tmp_path / str(dtype)):
            for x in torch.randn(8, 64, 16).to(dtype):
                optimizer.zero_grad(), model(x).float().square().mean().backward(), optimizer.step()
    result = trainprobe.compare(tmp_path / "torch.float32", tmp_path / "torch.bfloat16")
    assert (result.agree, [cause.name for cause in result.causes]) == (False, ["1.weight"])


def with_one_input(out, value):
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    with trainprobe.attach(model, optimizer, out=out, rules=False):
        for step in range(4):
            inputs = torch.randn(4096, 16)  # so many that one element does not move the mean
            inputs[0, 0] = value if step == 2 else 0
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), inputs[:, 1:5].argmax(1)).backward()
            optimizer.step()
    return out


@pytest.mark.parametrize("value", ["nan", "inf"])
def test_a_run_that_goes_nan_against_a_sound_one(tmp_path, value):
    runs = with_one_input(tmp_path / "sound", 0), with_one_input(tmp_path / "broken", float(value))
    for pair, words in ((runs, "and nan in B"), (runs[::-1], "is nan in A")):
        result = trainprobe.compare(*pair)
        assert (result.first.step, [cause.kind for cause in result.causes]) == (2, ["other_batch", "forward"])
        assert words in result.causes[1].message
