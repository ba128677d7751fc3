"""The `op` monitor, and what `compare` makes of its rows."""

import functools
import inspect
import math

import oracle
import originals
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import trainprobe


def gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x**3)))


def norm(x, eps=1e-5, unbiased=False):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().sum(-1, keepdim=True) / (x.shape[-1] - unbiased) + eps).sqrt()


def attend(q, k, v, scale=0.25):
    hidden = torch.ones(6, 6).triu(1).bool()
    return (q @ k.transpose(-1, -2) * scale).masked_fill(hidden, -math.inf).softmax(-1) @ v


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    def backward(context, gradient):
        return gradient * (1 - context.saved_tensors[0].abs())


FUSED = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "norm": lambda x: F.layer_norm(x, [16]),
    "attend": lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True),
    "tanh": torch.tanh,
    "loss": F.cross_entropy,
}
SPLIT = FUSED | {
    "gelu": gelu,
    "norm": norm,
    "attend": attend,
    "loss": lambda z, y: -z.log_softmax(1)[range(len(y)), y].mean(),
}


class Layer(nn.Module):
    def __init__(self, parts):
        super().__init__()
        self.qkv, self.up, self.parts = nn.Linear(16, 48), nn.Linear(16, 16), parts

    def forward(self, x):
        x = x + self.parts["attend"](*self.qkv(self.parts["norm"](x))[:, None].chunk(3, -1))[:, 0]
        return x + self.parts["tanh"](self.parts["gelu"](self.up(x)))


def train(out, parts, monitors=("param", "grad", "op"), steps=2, autocast=False, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(Layer(parts), Layer(parts), nn.Flatten(), nn.Linear(96, 5))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with trainprobe.attach(model, optimizer, out=out, monitors=monitors, strict=True, rules=False, **settings):
        for _ in range(steps):
            with torch.autocast("cpu", enabled=autocast):
                loss = parts["loss"](model(torch.randn(8, 6, 16)), torch.randint(5, (8,)))
            loss.backward()
            optimizer.step(), optimizer.zero_grad()
    return trainprobe.load(out)


@pytest.mark.parametrize("monitors", [["op"], "all"])
@pytest.mark.parametrize("autocast", [False, True])
def test_fused_and_split_operations_agree(tmp_path, monitors, autocast):
    a, b = train(tmp_path / "a", FUSED, monitors), train(tmp_path / "b", SPLIT, monitors, autocast=autocast)
    for result in (trainprobe.compare(a, b), trainprobe.compare(b, a)):
        assert (result.first, result.operation) == (None, None), result.headline


@pytest.mark.parametrize("monitors", [["op"], ["param", "grad", "op"]])
@pytest.mark.parametrize(
    ("sound", "other", "phase", "operation", "module"),
    [
        (FUSED, FUSED | {"gelu": F.gelu}, "forward", "aten.gelu", "0"),
        (FUSED, FUSED | {"norm": lambda x: F.layer_norm(x, [16], eps=1e-7)}, "forward", "aten.native_layer_norm", "0"),
        (FUSED, SPLIT | {"gelu": functools.partial(gelu, cubic=0.05)}, "forward", "aten.gelu", "0"),
        (FUSED, SPLIT | {"norm": functools.partial(norm, unbiased=True)}, "forward", "aten.native_layer_norm", "0"),
        (FUSED, SPLIT | {"attend": functools.partial(attend, scale=1)}, "forward", "aten._scaled_dot_product", "0"),
        (SPLIT, SPLIT | {"norm": functools.partial(norm, unbiased=True)}, "forward", "aten.div", "0"),
        (FUSED, SPLIT | {"tanh": WrongSlope.apply}, "backward", "aten.tanh_backward", "1"),
        (
            FUSED,
            FUSED | {"loss": functools.partial(F.cross_entropy, reduction="sum")},
            "forward",
            "aten.nll_loss",
            None,
        ),
    ],
)
def test_the_first_operation_that_differs(tmp_path, monitors, sound, other, phase, operation, module):
    result = trainprobe.compare(train(tmp_path / "a", sound, monitors), train(tmp_path / "b", other, monitors))
    found = result.operation
    assert found is not None, result.headline
    assert found.a.operation.startswith(operation), result.headline
    assert (found.step, found.phase, found.a.module, found.b.module, result.agree) == (0, phase, module, module, False)
    assert found.b.site.startswith("test_operations.py:")
    assert found.message in result.headline


def test_exact_names_the_first_other_bits(tmp_path):
    a, same = (train(tmp_path / name, FUSED, ["op"]) for name in "ab")
    assert trainprobe.compare(a, same, exact=True).agree
    nearly = functools.partial(gelu, cubic=0.04472)  # a few bits off, however a processor rounds
    other = train(tmp_path / "c", FUSED | {"gelu": nearly}, ["op"])
    assert trainprobe.compare(a, other, exact=True).operation.a.operation == "aten.gelu"


def test_the_rows(out):
    layer, x = nn.Sequential(nn.Linear(4, 3)), torch.randn(5, 4)
    optimizer = torch.optim.SGD(layer.parameters(), 0.0)
    with trainprobe.attach(layer, optimizer, out=out, monitors="all", strict=True, rules=False, bad_step="explain"):
        for _ in range(5):
            for _ in range(2):
                line, y = inspect.currentframe().f_lineno, layer(x)
                y.sin().sum().backward()
            with torch.no_grad():
                layer(x).cos()
            optimizer.step(), optimizer.zero_grad()
    assert torch._C._len_torch_dispatch_stack() == 0
    rows = trainprobe.load(out).ops()
    assert rows.step.unique().tolist() == [0, 1, 2]
    made = rows[(rows.step == 1) & (rows.scope == "output")].fillna({"name": "", "node": ""})
    forward = made[made.phase == "forward"]
    assert forward[["micro_step", "operation", "name", "site"]].values.tolist() == [
        [micro_step, f"aten.{name}", module, f"test_operations.py:{line + (name != 'addmm')}"]
        for micro_step in (0, 1)
        for name, module in (("addmm", "0"), ("sin", ""), ("sum", ""), ("ones_like", ""))
    ]
    oracle.assert_stats(forward.iloc[1], oracle.stats(y.detach().sin()))
    (product,) = made[(made.operation == "aten.mm") & (made.micro_step == 1)].to_dict("records")
    assert (product["node"], product["name"], product["site"]) == ("AddmmBackward0", "0", f"test_operations.py:{line}")
    assert product["norm"] == pytest.approx((y.double().cos().T @ x.double()).norm().item())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.layer = nn.LSTM(8, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        x = checkpoint(self.layer, checkpoint(self.layer, self.lstm(x)[0], use_reentrant=True), use_reentrant=False)
        return x.sigmoid().cumprod(1) @ x[0].T + x.prod()


@pytest.mark.parametrize("kind", ["cnn", "transformer", "recurrent", "compiled"])
def test_training_keeps_its_bits(out, kind):
    def trained(attach):
        model = originals.model_of(kind)
        model = Recurrent() if kind == "recurrent" else model
        if kind == "compiled":
            torch.compiler.reset()
            model.blocks[0].compile(backend=lambda graph, _: lambda *given: [one * 1.5 for one in graph(*given)])
        optimizer = torch.optim.Adam(model.parameters())
        with attach(model, optimizer):
            for x, _ in originals.batches(kind):
                model(torch.randn(4, 5, 8) if kind == "recurrent" else torch.tensor(x)).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
        return [oracle.stats(one.detach())["checksum"] for one in model.state_dict().values()]

    recording = functools.partial(trainprobe.attach, out=out, monitors=["op"], rules=False)
    with pytest.warns(trainprobe.RecordingWarning, match="compiled") if kind == "compiled" else torch.enable_grad():
        assert trained(recording) == trained(lambda *_: torch.enable_grad())
    assert set(trainprobe.load(out).ops().phase) == {"forward", "backward"}


@pytest.mark.slow
def test_two_runs_on_mindspore(tmp_path):
    import ports

    def run(name, fault=None, monitors=("param", "grad", "op")):
        ports.train(
            "transformer",
            functools.partial(trainprobe.attach, out=tmp_path / name, monitors=monitors, strict=True),
            fault,
        )
        return tmp_path / name

    a = run("a")
    assert trainprobe.compare(a, run("bare", monitors=["param"]), exact=True).agree
    found = trainprobe.compare(a, run("b", "scale")).operation
    assert (found.phase, found.a.operation, found.b.module) == ("forward", "Divs", "layers.0.attention")
    assert trainprobe.compare(a, run("c", "stopped gradient")).operation.phase == "backward"


def test_a_mask_of_large_numbers_hides_no_fault(tmp_path):
    def masked(q, k, v, scale):
        return (q @ k.transpose(-1, -2) * scale - 1e9 * torch.ones(6, 6).triu(1)).softmax(-1) @ v

    for name, scale in (("a", 0.25), ("b", 0.125)):
        train(tmp_path / name, FUSED | {"attend": functools.partial(masked, scale=scale)})
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b").operation.b.arguments == "0.125"
