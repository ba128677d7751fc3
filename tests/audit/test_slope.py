"""The experiment `slope`: what breaks a gradient is named, and what changes it on purpose passes."""

import pytest
import torch
from audited import WIDTH, Apply, Model, assert_passes, listed, next_token_loss, the_finding, tokens, train
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import trainprobe

TYPES = pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["float32", "bfloat16"])


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_wrong):
        ctx.save_for_backward(x)
        ctx.is_wrong = is_wrong
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        return gradient * (gate * (1 - gate) if ctx.is_wrong else gate + x * gate * (1 - gate)), None


class Binarise(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x > 0).to(x.dtype))
    backward = staticmethod(lambda ctx, gradient: gradient)


class Flip(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Cached(nn.Linear):
    """Its forward pass uses a copy of the weight, and its backward pass the weight itself."""

    copy = None

    def forward(self, x):
        if self.copy is None:
            self.copy = self.weight.detach().clone()
        return WithCopy.apply(x, self.weight, self.copy)


class WithCopy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, copy):
        ctx.save_for_backward(x, copy)
        return x @ copy.T

    @staticmethod
    def backward(ctx, gradient):
        x, copy = ctx.saved_tensors
        return gradient @ copy, gradient.flatten(0, 1).T @ x.flatten(0, 1), None


@TYPES
def test_a_wrong_custom_backward_is_named(out, autocast):
    finding = the_finding(train(out, Model(lambda x: Swish.apply(x, True), 0.1), autocast=autocast), "slope")
    assert (finding["name"], finding["severity"], finding["step"]) == ("blocks.1.middle", "warning", 0)
    assert "custom backward pass Swish" in finding["message"]


def gated_without_gradient(x):
    return x * x.detach().sigmoid()


def test_a_stray_detach_is_named_with_its_line(out):
    finding = the_finding(train(out, Model(gated_without_gradient)), "slope")
    assert finding["name"] == "blocks.1.middle"
    assert f"test_slope.py:{gated_without_gradient.__code__.co_firstlineno + 1}" in finding["message"]


@TYPES
def test_a_branch_that_is_cut_off_whole(out, autocast):
    assert (
        the_finding(train(out, Model(lambda x: F.gelu(x).detach()), autocast=autocast), "slope")["name"]
        == "blocks.1.middle"
    )


def test_a_layer_under_no_grad_in_the_middle(out):
    finding = the_finding(train(out, Model(torch.no_grad()(F.gelu))), "slope")
    assert (finding["name"], "no_grad" in finding["message"]) == ("blocks.1.middle", True)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("keeps_random_state", [False, True])
def test_a_recomputation(out, reentrant, keeps_random_state):
    def through(block, *given):
        return checkpoint(block, *given, use_reentrant=reentrant, preserve_rng_state=keeps_random_state)

    run = train(out, Model(dropout=0.3, through=through))
    if keeps_random_state:
        assert_passes(run, "again", "slope", "isolation")
    else:
        assert the_finding(run, "slope")["name"].endswith(".dropout")


@pytest.mark.parametrize("is_refreshed", [False, True])
def test_a_cache_of_weights(out, is_refreshed):
    model = Model(Cached(2 * WIDTH, 2 * WIDTH, bias=False))

    def passes(model):
        layer = model.blocks[1].middle
        layer.copy = layer.weight.detach().clone() if is_refreshed else layer.copy
        next_token_loss(model(ids := tokens()), ids).backward()

    run = train(out, model, passes)
    if is_refreshed:
        assert ("which the program refreshes" in listed(run), len(run.findings())) == (True, 0)
    else:
        finding = the_finding(run, "slope")
        assert (finding["name"], "stale cache" in finding["message"]) == ("blocks.1.middle", True)


def hooked(x):
    (y := F.gelu(x)).register_hook(lambda gradient: 0.1 * gradient)
    return y


MEANT = {
    "a right custom backward": lambda x: Swish.apply(x, False),
    "rounding with a detach": lambda x: x + ((4 * x).round() / 4 - x).detach(),
    "a step function": Binarise.apply,
    "gradient reversal": Flip.apply,
    "a shrunk gradient": lambda x: 0.1 * x + 0.9 * x.detach(),
    "a hook": hooked,
    "relu": F.relu,
    "a stable softmax": lambda x: (x - x.amax(-1, keepdim=True).detach()).softmax(-1),
    "top-k": lambda x: x * (x >= x.topk(8).values[..., -1:]),
    "batch norm": nn.Sequential(Apply(lambda x: x.mT), nn.BatchNorm1d(2 * WIDTH), Apply(lambda x: x.mT)),
}


@TYPES
@pytest.mark.parametrize("middle", MEANT.values(), ids=MEANT)
def test_what_is_meant_passes(out, middle, autocast):
    assert_passes(train(out, Model(middle, 0.1), autocast=autocast, steps=1), "again", "slope", "isolation")


class Siamese(nn.Module):
    def __init__(self, returns_loss):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 8))
        self.predictor, self.returns_loss = nn.Linear(8, 8), returns_loss

    def forward(self, first, second):
        guess, target = self.predictor(self.encoder(first)), self.encoder(second).detach()
        return F.mse_loss(guess, target) if self.returns_loss else (guess, target)


@pytest.mark.parametrize("where", ["in the model", "among the results", "in the loop"])
def test_a_stop_gradient_teacher_passes(out, where):
    def passes(model):
        views = torch.randn(2, 32, 8)
        if where == "in the loop":
            F.mse_loss(model.predictor(model.encoder(views[0])), model.encoder(views[1]).detach()).backward()
        else:
            (model(*views) if model.returns_loss else F.mse_loss(*model(*views))).backward()

    assert_passes(train(out, Siamese(where == "in the model"), passes), "again", "slope")


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_custom_function_between_the_model_and_the_loss(out, is_wrong):
    def passes(model):
        next_token_loss(Swish.apply(model(ids := tokens()), is_wrong), ids).backward()

    run = train(out, Model(), passes, steps=1)
    assert (
        "Swish in the code outside" in the_finding(run, "slope")["message"]
        if is_wrong
        else not assert_passes(run, "slope")
    )


def test_the_kinks_of_relu_are_not_told_as_a_meant_difference(out):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer, inputs = torch.optim.AdamW(model.parameters()), torch.randn(32, 16)
    with trainprobe.attach(model, optimizer, out=out, audit=True, strict=True):
        nn.functional.cross_entropy(model(inputs), inputs[:, :4].argmax(1)).backward()
        optimizer.step()
    told = listed(trainprobe.load(out))
    assert ("the loss changed as predicted" in told, "meant" in told) == (True, False), told
