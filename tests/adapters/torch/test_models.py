"""What may be given as a model, and the names that come of it."""

import pytest
import torch
from torch import nn, optim
from torch_runs import TorchWitness, check, mlp

import trainprobe


def tensors_of(out, model, parameters, **settings):
    optimizer = optim.SGD(parameters, 0.1)
    with trainprobe.attach(model, optimizer, out=out, **settings):
        optimizer.step()
    return trainprobe.load(out).tensors()


class Residual(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module


NAMES = ["0.weight", "0.bias", "3.weight", "3.bias"]
FORMS = {
    "module": (lambda m: m, NAMES),
    "generator": (lambda m: m.named_parameters(), NAMES),
    "mapping": (lambda m: dict(m.named_parameters()), NAMES),
    "wrapped": (lambda m: torch.compile(nn.DataParallel(m)), NAMES),
    "wrapped pairs": (lambda m: nn.DataParallel(torch.compile(m)).named_parameters(), NAMES),
    "dict": (lambda m: {"a": m[0], "b": m[3]}, ["a.weight", "a.bias", "b.weight", "b.bias"]),
    "own child called module": (lambda m: nn.Sequential(Residual(m)), [f"0.module.{name}" for name in NAMES]),
    "none": (lambda m: None, [f"group0.param{i}" for i in range(4)]),
    "bare": (lambda m: m.parameters(), [f"group0.param{i}" for i in range(4)]),
    "part": (lambda m: m[3], ["weight", "bias", "group0.param0", "group0.param1"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_names(out, form):
    model, (make, names) = mlp(), FORMS[form]
    assert tensors_of(out, make(model), model.parameters()).name.tolist() == names


def test_chunks_are_numbered(out):
    chunks = [nn.Linear(2, 3), nn.Linear(3, 4)]
    tensors = tensors_of(out, chunks, [p for chunk in chunks for p in chunk.parameters()])
    assert tensors[["vpp_stage", "name"]].values.tolist() == [[0, "weight"], [0, "bias"], [1, "weight"], [1, "bias"]]
    stats = trainprobe.load(out).stats("param_post", "weight")
    assert stats[["vpp_stage", "numel"]].values.tolist() == [[0, 6], [1, 12]]


def test_a_tied_weight_is_recorded_once_and_found_by_either_name(out):
    model = nn.ModuleDict({"embed": nn.Embedding(5, 3), "head": nn.Linear(3, 5)})
    model.head.weight = model.embed.weight
    tensors = tensors_of(out, model, model.parameters(), include="head.weight")
    assert tensors[["name", "aliases"]].values.tolist() == [["embed.weight", ["head.weight"]]]


def test_frozen_and_forgotten_parameters_are_recorded(out):
    model = mlp()
    model[0].weight.requires_grad_(False)
    tensors = tensors_of(out, model, model[3].parameters())
    assert (tensors.trainable.tolist(), tensors.group.isna().tolist()) == (
        [False, True, True, True],
        [True, True, False, False],
    )


def test_a_model_that_is_a_plain_object(out):
    class Plain:
        def __init__(self):
            torch.manual_seed(0)
            self.layers, self.gain = [{"w": torch.randn(3, 3, requires_grad=True)}], torch.ones(3, requires_grad=True)
            self.data, self.itself = torch.ones(3), self

        def parameters(self):
            return [self.layers[0]["w"], self.gain]

    def program(attach):
        model = Plain()
        optimizer = optim.Adam(model.parameters())
        witness = TorchWitness(zip(["layers.0.w", "gain"], model.parameters(), strict=True), optimizer)
        attach(model, optimizer)
        (model.data @ model.layers[0]["w"] * model.gain).sum().backward()
        witness.update(optimizer.step)
        return witness

    check(out, program)


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make", [lambda: nn.LazyLinear(2), lambda: torch.jit.script(nn.Linear(3, 2))], ids=["lazy", "script"]
)
def test_lazy_and_scripted_modules(out, make):
    model = make()
    optimizer = optim.Adam(model.parameters())
    with trainprobe.attach(model, optimizer, out=out, strict=True):
        model(torch.ones(3)).sum().backward()
        witness = TorchWitness(model, optimizer)
        witness.update(optimizer.step)
    witness.assert_equals(trainprobe.load(out).stats())


def test_tensors_that_cannot_be_read_are_put_on_record(out):
    flat = torch.ones(100)
    named = {"good": nn.Parameter(torch.ones(3)), "meta": torch.ones(3, device="meta"), "freed": flat[10:]}
    flat.untyped_storage().resize_(0)
    with pytest.warns(trainprobe.RecordingWarning) as caught:
        tensors_of(out, named, [named["good"]])
    assert "meta: param_pre cannot be read" in str(caught[0].message)
    with pytest.warns(trainprobe.RecordingWarning, match="missing"):
        run = trainprobe.load(out)
    assert (set(run.stats().name), set(run.gaps().name)) == ({"good"}, {"meta", "freed"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda m, o: (o, m), "model: expected PyTorch modules"),
        (lambda m, o: (m, optim.lr_scheduler.StepLR(o, 1)), "optimizer: expected"),
        (lambda m, o: (m, optim.Adam), "optimizer: expected"),
        (lambda m, o: (m, [o, o]), "given twice"),
        (lambda m, o: ("model", o), "got str"),
        (lambda m, o: (None, None), "expected those of PyTorch or MindSpore"),
        (lambda m, o: (nn.ReLU(), None), "no parameter"),
    ],
)
def test_wrong_arguments_leave_nothing_behind(out, arguments, message):
    model = mlp()
    with pytest.raises(trainprobe.SettingsError, match=message):
        trainprobe.attach(*arguments(model, optim.Adam(model.parameters())), out=out)
    assert not out.exists()
