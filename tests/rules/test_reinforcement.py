"""The rules on preference and reinforcement learning, on the names that TRL, verl and hand-written loops log."""

import re

import pytest
import torch
from doc_blocks import ROOT
from language import regressor, warned

import trainprobe
from trainprobe.rules.logged import MEANINGS

SOUND = {
    "reward": lambda step: 0.3 + 0.01 * (step % 3),
    "reward_std": lambda step: 0.2 * (step % 4 != 0),
    "entropy": lambda step: 2 - 0.03 * step,
    "kl": lambda step: 0.02 * step,
    "completions/clipped_ratio": lambda step: 0.2,
    "logps/chosen": lambda step: -40 - 0.2 * step,
    "logps/rejected": lambda step: -40 - 2 * step,
    "approx_kl": lambda step: 0.02 * (step % 4),
}


@pytest.mark.parametrize(
    ("changes", "rules"),
    [
        ({}, []),
        ({"reward_std": lambda step: 0}, ["no_advantage"]),
        ({"frac_reward_zero_std": lambda step: 0.85}, ["no_advantage"]),
        ({"reward_std": lambda step: 0.2 * (step < 8), "reward": lambda step: min(step / 8, 1)}, []),
        ({"entropy": lambda step: 2 * 0.8**step}, ["entropy_collapse"]),
        ({"entropy": lambda step: 2 * 0.8**step, "reward": lambda step: step / 40}, []),
        ({"kl": lambda step: 0.01 * 1.4**step}, ["kl_runaway"]),
        ({"kl": lambda step: -0.2 * step}, ["kl_runaway"]),
        ({"completions/clipped_ratio": lambda step: 1}, ["completions_cut"]),
        ({"response_length/clip_ratio": lambda step: min(step / 20, 1)}, ["completions_cut"]),
        ({"logps/chosen": lambda step: -40 - 1.5 * step}, ["likelihoods_fall"]),
        ({"approx_kl": lambda step: 0.05}, ["policy_mismatch"]),
        ({"train/ratio": lambda step: 0.8}, ["policy_mismatch"]),
        ({"training/rollout_probs_diff_mean": lambda step: 0.4}, ["policy_mismatch"]),
    ],
)
def test_a_logged_fault_gets_its_rule(out, changes, rules):
    model, loss_of = regressor()
    with trainprobe.attach(model, optimizer := torch.optim.Adam(model.parameters()), out=out, strict=True) as probe:
        for step in range(40):
            loss_of().backward(), optimizer.step(), optimizer.zero_grad()
            probe.log({name: curve(step) for name, curve in (SOUND | changes).items()})
    assert warned(trainprobe.load(out)) == rules


def test_every_name_is_documented():
    described = set(re.findall(r"`([^`\s]+)`", (ROOT / "docs/language_models.md").read_text(encoding="utf-8")))
    assert {name for names in MEANINGS.values() for name in names} <= described
