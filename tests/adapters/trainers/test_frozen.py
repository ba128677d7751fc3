"""Frozen weights are read at the start and then in turns, as in a LoRA fine-tune."""

import oracle
import peft
import pytest
import torch
from llama import TinyLlama, calls_in
from torch import nn
from torch_runs import TorchWitness

import trainprobe
from trainprobe.core.monitors.rotation import LONGEST_PERIOD


def lora():
    return TinyLlama(2, lambda model: peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["q_proj"])))


def test_a_lora_fine_tune_keeps_its_bits_and_each_stored_row_is_the_oracles(out):
    steps, bare = 2 + LONGEST_PERIOD, lora()
    for _ in range(steps):
        bare.step()
    work = lora()
    witness = TorchWitness(work.model, work.optimizer)
    work.optimizer.register_step_pre_hook(lambda *_: witness.before())
    work.optimizer.register_step_post_hook(lambda *_: witness.after())
    with trainprobe.attach(work.model, work.optimizer, out=out, strict=True):
        for _ in range(steps):
            work.step()
    assert all(map(torch.equal, bare.model.parameters(), work.model.parameters()))
    run = trainprobe.load(out)
    for row in run.stats().to_dict("records"):
        oracle.assert_stats(row, witness.rows[row["step"], row["name"], row["scope"]])
    reads = run.stats("param_post").groupby("name").step.count()
    assert reads.to_dict() == {name: steps if p.requires_grad else 3 for name, p in work.model.named_parameters()}
    for step, checksum in enumerate(run.steps().checksum_post):
        whole = sum(witness.rows[step, name, "param_post"]["checksum"] for name in witness.named)
        assert checksum % 2**64 == whole % 2**64
    assert run.findings().empty
    assert run.gaps().empty


class FineTune:
    def __init__(self, gives_all=False):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
        self.model[:4].requires_grad_(False)
        self.optimizer = torch.optim.Adam((self.model if gives_all else self.model[4]).parameters())

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.model(torch.randn(8, 64)).square().mean().backward()
            self.optimizer.step()


@pytest.mark.parametrize("gives_all", [False, True])
@pytest.mark.parametrize("is_counted", [False, True])
def test_a_change_is_found_at_once_if_pytorch_counts_it_and_else_in_its_turn(out, gives_all, is_counted):
    work = FineTune(gives_all)
    with trainprobe.attach(work.model, work.optimizer, out=out, strict=True):
        work.train(40)
        weight = work.model[2].weight
        (weight if is_counted else weight.data).mul_(3)
        work.train(40)
    (found,) = trainprobe.load(out).findings().itertuples()
    assert (found.rule, found.name, found.severity) == (
        "changed_outside_step",
        "2.weight",
        ["info", "warning"][gives_all],
    )
    assert found.step == (40 if is_counted else 66)
    assert "at some time since step 34" in found.message


def test_a_nan_in_a_frozen_weight_that_no_pass_uses_is_named(out):
    work = FineTune()
    work.model.spare = nn.Parameter(torch.ones(9), requires_grad=False)
    with trainprobe.attach(work.model, work.optimizer, out=out, strict=True):
        work.train(5)
        work.model.spare.data[3] = torch.nan
        work.train(LONGEST_PERIOD)
    assert trainprobe.load(out).findings()[["rule", "name"]].values.tolist() == [["nonfinite", "spare"]]


def test_a_weight_that_thaws_is_read_in_each_step_from_then_on(out):
    work = FineTune(gives_all=True)
    with trainprobe.attach(work.model, work.optimizer, out=out, strict=True):
        work.train(10)
        work.model[2].requires_grad_(True)
        work.train(5)
    run = trainprobe.load(out)
    assert run.stats("param_pre", "2.weight").step.tolist()[-5:] == [10, 11, 12, 13, 14]
    assert run.findings().query("severity != 'info'").empty


@pytest.mark.parametrize("has_other_base", [False, True])
def test_a_resume_is_checked_against_frozen_weights_as_they_were_last_read(out, has_other_base):
    work = FineTune()
    with trainprobe.attach(work.model, work.optimizer, out=out, strict=True):
        work.train(45)
    work.model[0].weight.data[0, 0] += has_other_base
    with trainprobe.attach(work.model, work.optimizer, out=out, strict=True):
        work.train(3)
    run = trainprobe.load(out)
    assert run.steps().step.tolist() == list(range(48))
    assert (
        run.findings()[["rule", "name"]].values.tolist() == [["weights_differ_at_resume", "0.weight"]] * has_other_base
    )


def test_a_users_rule_is_given_only_the_rows_that_were_measured(out):
    work, seen = FineTune(), {}
    rules = {"count": lambda step: seen.update({step.step: len(step.stats)})}
    with trainprobe.attach(work.model, work.optimizer, out=out, strict=True, rules=rules):
        work.train(12)
    assert seen == trainprobe.load(out).stats().groupby("step").size().to_dict()


def test_the_calls_of_a_step_do_not_grow_with_the_model(tmp_path):
    added = []
    for layers in (1, 4):
        work = TinyLlama(layers)
        work.step()
        bare = calls_in(work.step)
        with trainprobe.attach(work.model, work.optimizer, out=tmp_path / str(layers), strict=True):
            for _ in range(10):
                work.step()
            added.append(calls_in(work.step, 6) - bare)
    assert added[1] <= added[0] + 20  # one list of addresses or another has moved
