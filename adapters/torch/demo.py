"""The demo's transformer and training step on PyTorch."""

import torch
from torch import nn
from torch.nn import functional

from trainprobe.adapters.common.demo import BLOCKS, CONTEXT, HEADS, LEARNING_RATE, WIDTH, counted_tokens
from trainprobe.core.arrays import Int64s


class DetachedGate(nn.Linear):
    """A gated layer with a stray detach. It gives the right results and the wrong gradients."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Apply the linear layer, and gate the result by the sigmoid of its detached self."""
        hidden = super().forward(x)
        return hidden * hidden.detach().sigmoid()


class Block(nn.Module):
    """A pre-norm transformer block, with causal self-attention and an MLP."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "out": nn.Linear(width, width)})
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.attn["qkv"](self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attn["out"](mixed.transpose(1, 2).flatten(2))
        result: torch.Tensor = x + self.mlp["fc2"](functional.gelu(self.mlp["fc1"](self.norm2(x))))
        return result


class Transformer(nn.Module):
    """A small causal language model over `alphabet` tokens."""

    def __init__(
        self, alphabet: int, width: int = WIDTH, blocks: int = BLOCKS, heads: int = HEADS, context: int = CONTEXT
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(alphabet, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(blocks)))
        self.head = nn.Linear(width, alphabet, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the next-token logits at each position."""
        logits: torch.Tensor = self.head(self.blocks(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]))
        return logits


class Training:
    """The demo's model and optimizer, with an optional deliberate `fault`."""

    def __init__(self, alphabet: int, fault: str | None) -> None:
        torch.manual_seed(0)
        self.model, self._fault, self._steps = Transformer(alphabet), fault, 0
        rate = {"update_too_large": 1.0, "lr_zero": 0.0, "update_lost_to_rounding": 1e-5}.get(
            fault or "", LEARNING_RATE
        )
        if fault == "update_lost_to_rounding":
            self.model.bfloat16()
        if fault == "audit_slope":
            self.model.get_submodule("blocks.1.mlp").fc1 = DetachedGate(WIDTH, 4 * WIDTH)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), rate)
        if fault == "not_in_optimizer":
            self.model.head = nn.Linear(WIDTH, alphabet, bias=False)
        if fault == "no_gradient":
            self.model.tokens.register_forward_hook(lambda module, inputs, output: output.detach())

    def loss(self, inputs: torch.Tensor, targets: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
        """Return the cross-entropy, averaged over each sequence's `counted` tokens and then over the batch."""
        logits = self.model(inputs).float()
        losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(counted)
        return ((losses * counted).sum(1) / counted.sum(1)).mean()

    def step(self, inputs: Int64s, targets: Int64s) -> float:
        """Train on one batch, and return its loss."""
        counted = counted_tokens(inputs.shape, self._fault, self._steps)
        loss = self.loss(*map(torch.from_numpy, (inputs, targets, counted)))
        if self._fault != "grads_not_cleared":
            self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self._steps += 1
        return loss.item()
