"""Runs a PyTorch program under the deep monitors, and works out its activations with PyTorch's own hooks."""

import copy
from collections import Counter

import oracle
import torch

import trainprobe

DEEP = ["param", "grad", "optimizer", "activation", "local_grad", "histogram", "spectral", "attention"]
KEYS = ["micro_step", "name", "scope", "call", "item"]


def one_step(model, passes, attach=lambda *_: None):
    torch.manual_seed(1)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    probe = attach(model, optimizer)
    passes(model)
    gradients = [p.grad.clone() for p in model.parameters() if p.grad is not None]
    optimizer.step()
    probe and probe.stop()
    return [*gradients, *model.state_dict().values(), torch.get_rng_state()]


def recorded(out, model, passes, **settings):
    """The run of one step, which must leave the same bits as it does unrecorded."""
    settings = {"monitors": DEEP, "strict": True, **settings}
    bare = one_step(copy.deepcopy(model), passes)
    seen = one_step(copy.deepcopy(model), passes, lambda *given: trainprobe.attach(*given, out=out, **settings))
    for one, other in zip(bare, seen, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)
    return trainprobe.load(out)


def rows_of(run, scopes=("input", "output", "grad_input", "grad_output")):
    rows = run.stats(scope=list(scopes)).to_dict("records")
    keyed = {tuple(row[key] for key in KEYS): row for row in rows}
    assert len(keyed) == len(rows)
    return keyed


def by_hooks(model, passes):
    """For a program of one micro-step whose modules take and return tensors by position."""
    model, rows, calls, running = copy.deepcopy(model), {}, Counter(), {}

    def see(name, scope, call, tensors):
        for item, tensor in enumerate(tensors if isinstance(tensors, tuple) else [tensors]):
            if isinstance(tensor, torch.Tensor):
                rows[0, name, scope, call, str(item)] = oracle.stats(tensor)

    def follow(name, module):
        def before(_, args):
            see(name, "input", calls[name], args)

        def after(_, args, result):
            see(name, "output", calls[name], result)
            running.setdefault(name, []).append(calls[name])
            calls[name] += 1

        def backward(_, inputs, outputs):
            call = running[name].pop()
            see(name, "grad_output", call, outputs)
            see(name, "grad_input", call, inputs)

        module.register_forward_pre_hook(before)
        module.register_forward_hook(after)
        module.register_full_backward_hook(backward)

    for name, module in model.named_modules():
        follow(name or type(module).__name__, module)
    one_step(model, passes)
    return rows


def assert_rows(got, expected):
    assert sorted(got) == sorted(expected)
    for key, row in expected.items():
        (oracle.assert_near if key[2].startswith("grad") else oracle.assert_stats)(got[key], row, key)
