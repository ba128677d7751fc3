"""What an audit costs, in steps of the same run."""

import statistics
import tempfile
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import trainprobe

EVERY = 12


def cost(in_bfloat16):
    """The first audit spans four steps. A repeat costs the same however far apart the repeats are."""
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 6, "num_attention_heads": 4}
    length = 32 if in_bfloat16 else 512  # a CPU may multiply bfloat16 far more slowly
    model = LlamaForCausalLM(LlamaConfig(vocab_size=4096, pad_token_id=0, **sizes))
    optimizer, mask = (
        torch.optim.AdamW(model.parameters()),
        torch.arange(length) < torch.arange(length, length - 16, -4)[:, None],
    )

    def step():
        began, ids = time.perf_counter(), torch.randint(1, 4096, mask.shape) * mask
        with torch.autocast("cpu", torch.bfloat16, in_bfloat16):
            loss = model(input_ids=ids, attention_mask=mask.long(), labels=ids.masked_fill(~mask, -100)).loss
        loss.backward()
        optimizer.step(), optimizer.zero_grad()
        return time.perf_counter() - began

    def seconds(steps, **settings):
        with tempfile.TemporaryDirectory() as out:
            with trainprobe.attach(model, optimizer, out=out, first_step=0, rules=False, strict=True, **settings):
                times = [step() for _ in range(steps)]
            return times, trainprobe.load(out).audits()

    usual = statistics.median(seconds(6)[0])
    times, audits = seconds(2 * EVERY + 1, audit={"every": EVERY})
    assert "failed" not in set(audits.outcome)
    between = statistics.median(times[4:EVERY] + times[EVERY + 1 : -1])
    repeat = (times[EVERY] + times[-1]) / 2 - between
    return {
        "ms a step": 1e3 * usual,
        "a step between audits, over that": between / usual,
        "first audit, in steps": (sum(times[:4]) - 4 * between) / between,
        "a repeat, in steps": repeat / between,
        "every 1,000 steps, % of a run": 100 * repeat / between / 1000,
    }
