"""The `data` monitor on PyTorch."""

import copy
import dataclasses
import gc
import itertools
import pickle
from collections import UserDict
from collections.abc import Mapping

import cloudpickle
import oracle
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torch_runs import command, mlp, script

import trainprobe


def dataset(count=40):
    """A sample's first feature is its index."""
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(1))
    x[:, 0] = torch.arange(count) / count
    return TensorDataset(x, torch.arange(count) % 3)


def update(optimizer, loss):
    optimizer.zero_grad(), loss.backward(), optimizer.step()


def fit(out, batches, model=None, change=lambda x: x, **settings):
    """Returns the run, and the indices that each step really had."""
    model, used = model or mlp(), []
    optimizer = torch.optim.Adam(model.parameters())
    with trainprobe.attach(model, optimizer, out=out, strict=True, **settings):
        for x, y in batches():
            used.append((x[:, 0] * 40).round().long().tolist())
            update(optimizer, F.cross_entropy(model(change(x)), y))
    return trainprobe.load(out), used


@dataclasses.dataclass
class Batch:
    image: torch.Tensor
    extras: dict


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, batch, *more, mask=None):
        return self.body(batch.image)


@pytest.mark.parametrize("backend", ["host", "portable"])
@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_each_field_has_the_oracles_statistics(out, monkeypatch, backend, form):
    monkeypatch.setenv("TRAINPROBE_BACKEND", backend)
    model, given = Nested(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with trainprobe.attach(model, optimizer, out=out, strict=True, format=form):
        for _ in range(4):
            given.append(
                [torch.randn(6, 8).T, torch.randint(9, (8, 2)), torch.randn(8).bfloat16(), torch.rand(8) < 0.5]
            )
            image, ids, weights, mask = given[-1]
            update(optimizer, model(Batch(image, {"ids": ids, "text": "a"}), [weights], mask=mask).square().mean())
    rows = trainprobe.load(out).batches()
    assert rows.field.tolist() == ["batch.image", "batch.extras.ids", "1.0", "mask"] * 4
    assert rows.layer.dropna().tolist() == ["body.0"] * 4
    for row, tensor in zip(rows.to_dict("records"), itertools.chain(*given), strict=True):
        is_guessable = row["field"] != "batch.image"  # it has so few bits that a checksum would give it away
        oracle.assert_stats(row, oracle.stats(tensor) | ({"checksum": None} if is_guessable else {}))
        assert (row["shape"], row["phase"], row["name"]) == (list(tensor.shape), "training", "Nested")


def ahead(loader, count):
    batches = iter(loader)
    while group := list(itertools.islice(batches, count)):
        yield from group


def one_ahead(loader):
    for first, _ in itertools.pairwise(itertools.chain(loader, [None])):
        yield first


LOOPS = {
    "plain": (lambda loader: loader, {}),
    "workers": (lambda loader: loader, {"num_workers": 2}),
    "persistent": (lambda loader: loader, {"num_workers": 1, "persistent_workers": True}),
    "in groups": (lambda loader: ahead(loader, 3), {}),
    "one ahead": (one_ahead, {}),
    "skipping": (lambda loader: itertools.islice(loader, 1, None, 2), {}),
}


@pytest.mark.parametrize("backend", ["host", "portable"])
@pytest.mark.parametrize("loop", LOOPS)
def test_the_indices_are_those_of_the_batch_that_the_model_got(out, monkeypatch, loop, backend):
    monkeypatch.setenv("TRAINPROBE_BACKEND", backend)
    through, options = LOOPS[loop]
    loader = DataLoader(dataset(), 6, shuffle=True, **options)
    run, used = fit(out, lambda: itertools.chain.from_iterable(through(loader) for _ in range(2)), change=torch.clone)
    rows = run.batches()
    assert rows.samples.tolist() == used
    assert rows.epoch.tolist() == [0] * (len(used) // 2) + [1] * (len(used) // 2)
    assert rows[["loader", "loader_length", "loader_batch_size", "shuffled"]].drop_duplicates().values.tolist() == [
        [0, 7, 6, True]
    ]


def test_a_changed_batch_has_indices_only_where_they_are_sure(tmp_path):
    loader = DataLoader(dataset(), 8, shuffle=True)
    run, used = fit(tmp_path / "a", lambda: loader, change=lambda x: x / 2)
    assert run.batches().samples.tolist() == used
    run, _ = fit(tmp_path / "b", lambda: one_ahead(loader), change=lambda x: x / 2)
    assert run.batches().samples.isna().all()


@pytest.mark.parametrize("workers", [0, 2])
def test_training_and_the_order_of_samples_stay_the_same(out, workers):
    def run(attach):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        with attach(model, optimizer, out=out):
            for _ in range(2):
                for x, y in DataLoader(dataset(), 8, shuffle=True, num_workers=workers):
                    update(optimizer, F.cross_entropy(model(x), y))
        return [p.tolist() for p in model.parameters()], torch.get_rng_state().tolist()

    assert run(trainprobe.attach) == run(lambda *_, **__: trainprobe.Probe(None, out))


@pytest.mark.parametrize("backend", ["host", "portable"])
@pytest.mark.parametrize("where", ["input", "target"])
def test_a_nan_is_traced_to_its_sample(out, monkeypatch, backend, where):
    monkeypatch.setenv("TRAINPROBE_BACKEND", backend)
    model, x, y = mlp(), torch.randn(40, 6), torch.randn(40, 3)
    (x if where == "input" else y)[23, 1] = torch.nan
    optimizer = torch.optim.Adam(model.parameters())
    with trainprobe.attach(model, optimizer, out=out):
        for inputs, targets in DataLoader(TensorDataset(x, y), 8, shuffle=True):
            update(optimizer, F.mse_loss(model(inputs), targets))
    (finding,) = trainprobe.load(out).findings().to_dict("records")
    assert (finding["rule"], finding["figures"]["sample"]) == ("nonfinite", 23)
    assert finding["message"].startswith(f"the {where}")


def test_validation_is_apart_and_waits_in_bounded_memory(out):
    model = mlp()
    optimizer, held_out = torch.optim.Adam(model.parameters()), DataLoader(dataset(600), 1)
    with trainprobe.attach(model, optimizer, out=out, strict=True) as probe:
        for _ in range(2):
            model.train()
            update(optimizer, model(torch.randn(8, 6)).square().mean())
            model.eval()
            for x, _ in held_out:
                model(x)  # even with gradients on
            probe.flush()
            assert len(trainprobe.load(out).batches(phase="validation")) % 600 > 500
    run = trainprobe.load(out)
    rows = run.batches()
    assert rows.groupby(["step", "phase", "training_mode"]).size().to_dict() == {
        (0, "training", True): 1,
        (1, "training", True): 1,
        (1, "validation", False): 600,
        (2, "validation", False): 600,
    }
    assert rows[rows.step == 1].call.tolist() == list(range(601))
    assert (run.steps().step.tolist(), run.findings().empty) == ([0, 1], True)


def test_a_model_that_is_not_itself_called(out):
    model = nn.ModuleDict({"encoder": mlp(), "head": nn.Linear(3, 3), "criterion": nn.CrossEntropyLoss()})
    optimizer = torch.optim.Adam(model.parameters())
    with trainprobe.attach(model, optimizer, out=out, strict=True):
        for x, y in DataLoader(dataset(), 8):
            update(optimizer, model.criterion(model.head(model.encoder(x)), y))
    assert trainprobe.load(out).batches().name.tolist() == ["encoder"] * 5


@pytest.mark.parametrize("how", ["before", "after", "in place"])
def test_a_compiled_model_is_seen_from_outside_and_compiles_as_before(out, how):
    def run(attach):
        torch.compiler.reset()
        model, graphs = Nested(), []
        options = {"backend": lambda graph, _: graphs.append(graph.code) or graph, "fullgraph": True}
        optimizer = torch.optim.Adam(model.parameters())
        call = torch.compile(model, **options) if how != "in place" else model.compile(**options) or model
        with attach(call if how == "before" else model, optimizer, out=out):
            for x, y in DataLoader(dataset(), 8):
                update(optimizer, F.cross_entropy(call(Batch(x, {})), y))
        return graphs, [p.tolist() for p in model.parameters()]

    assert run(trainprobe.attach) == run(lambda *_, **__: trainprobe.Probe(None, out))
    stored = trainprobe.load(out)
    assert stored.batches()[["step", "field"]].values.tolist() == [[step, "batch.image"] for step in range(5)]
    assert stored.losses().kind.tolist() == ["cross_entropy"] * 5


def test_copies_of_the_model_are_their_own_and_nothing_is_left_behind(out):
    class Local(nn.Sequential):
        pass

    model, originals = Local(*mlp()), (torch.autograd.backward, dict(vars(Local)))
    optimizer = torch.optim.Adam(model.parameters())
    with trainprobe.attach(model, optimizer, out=out, strict=True):
        for _ in range(4):
            update(optimizer, model(torch.randn(8, 6)).square().mean())
        assert b"trainprobe" not in cloudpickle.dumps(model) + pickle.dumps(model[0])
        copy.deepcopy(model)(torch.randn(8, 6))
        torch.jit.script(model)(torch.randn(8, 6))
    assert len(trainprobe.load(out).batches()) == 4
    assert (torch.autograd.backward, set(vars(Local)) - {"__slotnames__", "__annotations__"}) == (
        originals[0],
        set(originals[1]),
    )


def test_filters_and_schedule(out):
    model = Nested()
    optimizer = torch.optim.Adam(model.parameters())
    monitors = ["grad", trainprobe.DataMonitor(exclude="*.ids", every=2), "loss"]
    with trainprobe.attach(model, optimizer, out=out, monitors=monitors, include="*.bias"):
        for _ in range(5):
            update(optimizer, model(Batch(torch.randn(8, 6), {"ids": torch.ones(8)})).square().mean())
    run = trainprobe.load(out)
    assert run.batches()[["step", "field"]].values.tolist() == [[step, "batch.image"] for step in (0, 2, 4)]
    assert (len(run.losses()), set(run.tensors().name)) == (5, {"body.0.bias", "body.3.bias"})


def test_a_single_value_is_not_stored(out):
    model = nn.Linear(1, 5)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with trainprobe.attach(model, optimizer, out=out):
        update(optimizer, F.cross_entropy(model(torch.tensor([[0.25]])), torch.tensor([3])))
    run = trainprobe.load(out)
    assert run.batches()[["min", "max", "mean", "norm"]].isna().all(axis=None)
    assert run.losses()[["top_label", "label_min", "label_max"]].isna().all(axis=None)


@pytest.mark.parametrize("steps", [True, False])
def test_trainprobe_run_has_the_first_batch_and_sees_a_missing_step(steps):
    train = script(f"""
        import torch
        model, x = torch.nn.Linear(4, 3), torch.randn(96, 4)
        optimizer = torch.optim.Adam(model.parameters())
        for x, y in torch.utils.data.DataLoader(list(zip(x, torch.randint(3, (96,)))), 4):
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(model(x / 2), y)).backward()
            {steps} and optimizer.step()
            print(loss.item())
    """)
    done = command("run", "--out", "run", train)
    run, losses = trainprobe.load("run"), list(map(float, done.stdout.split()))
    assert (run.losses().value.tolist(), run.batches().samples[0]) == (losses, [0, 1, 2, 3])
    assert (run.steps().loss.tolist(), run.findings().rule.tolist()) == ((losses, []) if steps else ([], ["no_update"]))


def test_trainprobe_run_follows_an_optimizer_that_is_replaced_after_a_trial_pass():
    train = script("""
        import torch
        body = torch.nn.Linear(4, 3)
        trial = torch.optim.SGD(body.parameters(), 0.1)
        body(torch.ones(2, 4))
        model = torch.nn.Sequential(body, torch.nn.Linear(3, 1))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            optimizer.zero_grad(), model(torch.randn(2, 4)).sum().backward(), optimizer.step()
    """)
    command("run", "--out", "run", train)
    run = trainprobe.load("run")
    assert run.steps()[["optimizer", "step"]].values.tolist() == [["0", 0], ["0", 1], ["0", 2]]
    assert run.tensors().name.tolist() == ["0.weight", "0.bias", "1.weight", "1.bias"]


def test_a_generators_noise_is_no_draw(out):
    nets = nn.ModuleDict({"maker": nn.Linear(2, 6), "critic": mlp()})
    optimizer = torch.optim.SGD(nets.parameters(), 0.01)
    with trainprobe.attach(nets, optimizer, out=out, strict=True):
        for x, _ in DataLoader(dataset(16), 8):
            update(optimizer, nets.maker(torch.randn(8, 2)).mean() + nets.critic(x).mean())
    assert trainprobe.load(out).batches().samples.tolist() == [None, list(range(8)), None, list(range(8, 16))]


def test_a_second_loader_that_joins_later_is_training(out):
    model = mlp()
    optimizer, replay = torch.optim.Adam(model.parameters()), iter(DataLoader(dataset(80), 8))
    with trainprobe.attach(model, optimizer, out=out, on_finding=pytest.fail):
        for step, batch in enumerate(DataLoader(dataset(120), 8)):
            batches = [next(replay)] * (step >= 8) + [batch] if step >= 8 else [batch]
            update(optimizer, sum(F.cross_entropy(model(x), y) for x, y in batches))
    assert trainprobe.load(out).batches().groupby("phase").loader.nunique().to_dict() == {"training": 2}


def test_the_sample_is_found_in_a_batch_that_the_program_has_reordered(out):
    data = dataset()
    data.tensors[0][3, 2] = torch.nan
    run, _ = fit(out, lambda: DataLoader(data, 8), change=lambda x: x.flip(0))
    assert run.batches(0)[["bad_row", "bad_sample"]].values.tolist() == [[4, 3]]


def test_batches_are_still_stored_after_their_optimizer_is_dropped(out):
    nets = {"a": mlp(), "b": mlp()}
    optimizers = {key: torch.optim.SGD(net.parameters(), 0.1) for key, net in nets.items()}
    with trainprobe.attach(nets, optimizers, out=out, strict=True), torch.no_grad():
        del optimizers["b"]
        gc.collect()
        for _ in range(300):
            nets["b"](torch.randn(2, 6))
    assert len(trainprobe.load(out).batches()) == 300


def test_the_programs_buffers_can_still_be_resized(out):
    model, labels = mlp(), torch.empty(0, dtype=torch.long)
    optimizer = torch.optim.Adam(model.parameters())
    with trainprobe.attach(model, optimizer, out=out, strict=True):
        for x, y in DataLoader(dataset(), 16):
            update(optimizer, F.cross_entropy(model(x), labels.resize_(len(y)).copy_(y)))
            assert [one.untyped_storage().resizable() for one in (x, y, labels)] == [True] * 3


def test_a_mapping_that_makes_up_its_values_is_not_read(out):
    class Augmented(Mapping):
        __iter__, __len__ = lambda _: iter(["x"]), lambda _: 1

        def __getitem__(self, key):
            pytest.fail("it was read")

    model = Nested()
    optimizer = torch.optim.Adam(model.parameters())
    with trainprobe.attach(model, optimizer, out=out, strict=True):
        model(Batch(torch.randn(8, 6), UserDict(ids=torch.ones(8))), Augmented(), list(range(10**6)))
    assert trainprobe.load(out).batches().field.tolist() == ["batch.image", "batch.extras.ids"]


def test_a_replayed_batch_keeps_its_own_indices(out):
    def delayed():
        return (first for first, _ in itertools.pairwise(itertools.chain([next(batches)], batches)))

    batches = iter(DataLoader(dataset(), 8, shuffle=True))
    run, used = fit(out, delayed)
    assert run.batches().samples.tolist() == used


def doubled(samples):
    """As for preference pairs: all prompts start alike, and each comes twice."""
    return torch.stack([*samples, *samples])


def test_batches_that_start_alike_get_their_own_indices(out):
    rows = torch.ones(48, 64)
    rows[:, 3] = torch.arange(48)
    loader = torch.utils.data.DataLoader(rows, 4, shuffle=True, collate_fn=doubled)
    model, true = nn.Sequential(nn.Linear(64, 2)), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with trainprobe.attach(model, optimizer, out=out, strict=True):
        for batch in ahead(loader, 3):
            with torch.no_grad():
                model(batch)  # the reference pass
            update(optimizer, model(batch).mean())
            true.append(batch[:4, 3].long().tolist())
    assert [list(samples) for samples in trainprobe.load(out).batches(phase="training").samples] == true


@pytest.mark.parametrize(("collate", "named"), [(None, [13]), (lambda samples: torch.stack(samples[::-1]), [])])
def test_a_bad_sample_is_right_or_null(out, collate, named):
    rows = torch.randn(24, 6)
    rows[13, 0] = torch.nan
    model = nn.Sequential(nn.Linear(6, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with trainprobe.attach(model, optimizer, out=out, strict=True):
        for batch in torch.utils.data.DataLoader(rows, 8, collate_fn=collate):
            update(optimizer, model(batch).mean())
    stored = trainprobe.load(out).batches()
    assert (stored.bad_row.count(), stored.bad_sample.dropna().tolist()) == (1, named)


@pytest.mark.parametrize(
    ("labels", "is_stored"),
    [
        (lambda: torch.tensor([31337]), False),
        (lambda: torch.randint(10, (12,)), False),
        (lambda: torch.randint(2, (48,)).float(), False),
        (lambda: torch.cat([torch.full((500,), -100), torch.randint(50_000, (2,))]), False),
        (lambda: torch.randint(50_000, (512,)), True),
    ],
)
def test_no_checksum_that_could_be_solved_for_the_labels(out, labels, is_stored):
    class Labelled(nn.Linear):
        def forward(self, x, labels):
            return super().forward(x).mean()

    optimizer = torch.optim.SGD((model := Labelled(6, 2)).parameters(), 0.1)
    with trainprobe.attach(model, optimizer, out=out, strict=True):
        update(optimizer, model(torch.randn(8, 6), labels()))
    assert trainprobe.load(out).batches().checksum.notna().tolist() == [True, is_stored]


def test_a_batch_under_a_function_transform_is_a_gap(out):
    optimizer = torch.optim.SGD((model := nn.Sequential(nn.Linear(6, 6))).parameters(), 0.1)
    with pytest.warns(trainprobe.RecordingWarning, match="torch.func"), trainprobe.attach(model, optimizer, out=out):
        [update(optimizer, sum(torch.func.jvp(model, (x,), (x,))).mean()) for x in torch.randn(3, 8, 6)]
    with pytest.warns(trainprobe.RecordingWarning):
        assert trainprobe.load(out).gaps()[["first_step", "last_step"]].values.tolist() == [[0, 2]]


def test_a_jagged_activation_has_the_statistics_of_its_values(out):
    optimizer = torch.optim.SGD((model := nn.Sequential(nn.Linear(6, 4), nn.GELU())).parameters(), 0.1)
    with trainprobe.attach(model, optimizer, out=out, monitors=["activation"], strict=True):
        values = model(torch.nested.nested_tensor_from_jagged(torch.randn(20, 6), torch.tensor([0, 3, 20]))).values()
        update(optimizer, values.mean())
    oracle.assert_stats(trainprobe.load(out).stats("output", "1").iloc[0], oracle.stats(values))
