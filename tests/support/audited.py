"""A small causal model into which faults can be put, and an audited loop. The faults are model-written."""

import contextlib
import math

import torch
from torch import nn
from torch.nn import functional as F

import trainprobe

VOCABULARY, WIDTH = 40, 32


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, visible):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~visible, -1e4)
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Block(nn.Module):
    def __init__(self, middle, dropout):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.up, self.middle, self.down = nn.Linear(WIDTH, 2 * WIDTH), middle, nn.Linear(2 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, visible):
        x = x + self.dropout(self.attention(self.norm1(x), visible))
        return x + self.dropout(self.down(self.middle(self.up(self.norm2(x)))))


class Model(nn.Module):
    """`middle` stands in the second block's MLP. `ignores` names the masks that attention does not get."""

    def __init__(self, middle=None, dropout=0.0, ahead=0, ignores=(), through=lambda block, *given: block(*given)):
        super().__init__()
        torch.manual_seed(0)
        middle = middle if isinstance(middle, nn.Module) else Apply(middle or F.gelu)
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(64, WIDTH)
        self.blocks = nn.ModuleList([Block(nn.GELU(), dropout), Block(middle, dropout)])
        self.head, self.ahead, self.ignores, self.through = nn.Linear(WIDTH, VOCABULARY), ahead, ignores, through

    def forward(self, input_ids, attention_mask=None, position_ids=None, labels=None):
        length = input_ids.shape[1]
        visible = torch.ones(1, 1, length, length).tril(self.ahead).bool()
        if attention_mask is not None and "padding" not in self.ignores:
            visible = visible & attention_mask[:, None, None].bool()
        if position_ids is not None and "documents" not in self.ignores:
            documents = (position_ids == 0).cumsum(1)
            visible = visible & (documents[:, None, :, None] == documents[:, None, None])
        x = self.tokens(input_ids) + self.positions(torch.arange(length) if position_ids is None else position_ids)
        for block in self.blocks:
            x = self.through(block, x, visible)
        return self.head(x) if labels is None else next_token_loss(self.head(x), labels)


def next_token_loss(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten(), **options)


def tokens(rows=6, length=20):
    return (torch.randint(VOCABULARY, (rows, 1)) + torch.randint(1, 4, (rows, length)).cumsum(1)) % (VOCABULARY - 1) + 1


def plain_pass(model):
    next_token_loss(model(ids := tokens()), ids).backward()


def train(out, model, passes=plain_pass, optimizer=None, steps=4, autocast=None, **settings):
    """Return the run, or with no `out` only train."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-3)
    settings = {"audit": True, "strict": True, "rules": False} | settings
    torch.manual_seed(1)
    with contextlib.nullcontext() if out is None else trainprobe.attach(model, optimizer, out=out, **settings):
        for _ in range(steps):
            with torch.autocast("cpu", autocast or torch.bfloat16, enabled=autocast is not None):
                passes(model)
            optimizer.step()
            optimizer.zero_grad()
    return None if out is None else trainprobe.load(out)


def outcomes(run):
    """Return each experiment's worst outcome. No experiment may have raised."""
    rows = run.audits()
    assert "experiment raised" not in listed(run), listed(run)
    order = ["failed", "passed", "not checked"]
    return {name: min(own.outcome, key=order.index) for name, own in rows.groupby("experiment")}


def listed(run):
    rows = run.audits(parts=True)
    return "\n".join(f"{row.step} {row.experiment} {row.outcome}: {row.reason}" for row in rows.itertuples())


def the_finding(run, experiment):
    findings = run.findings()
    assert [name for name, outcome in outcomes(run).items() if outcome == "failed"] == [experiment], listed(run)
    assert findings.rule.tolist() == [f"audit_{experiment}"]
    return findings.iloc[0].to_dict()


def assert_passes(run, *experiments):
    found = outcomes(run)
    assert run.findings().message.tolist() == []
    assert {name: found[name] for name in experiments} == dict.fromkeys(experiments, "passed"), listed(run)
