"""The demo's transformer and training step on MindSpore."""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from trainprobe.adapters.common.demo import BLOCKS, CONTEXT, HEADS, LEARNING_RATE, WIDTH, counted_tokens
from trainprobe.core.arrays import Int64s
from trainprobe.core.errors import SettingsError


class DetachedGate(nn.Dense):  # type: ignore[misc]
    """A gated layer with a stray stop_gradient. It gives the right results and the wrong gradients."""

    def construct(self, x: Any) -> Any:
        hidden = super().construct(x)
        return hidden * ops.stop_gradient(hidden).sigmoid()


class Block(nn.Cell):  # type: ignore[misc]
    """A pre-norm transformer block: self-attention and an MLP."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm((width,))
        self.qkv, self.out = nn.Dense(width, 3 * width), nn.Dense(width, width)
        self.norm2 = nn.LayerNorm((width,))
        self.fc1, self.fc2 = nn.Dense(width, 4 * width), nn.Dense(4 * width, width)

    def construct(self, x: Any, mask: Any) -> Any:
        batch, length, width = x.shape
        q, k, v = ops.unstack(
            self.qkv(self.norm1(x)).reshape(batch, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        )
        weights = ops.softmax(ops.matmul(q, k.swapaxes(-1, -2)) * (width // self.heads) ** -0.5 + mask, -1)
        x = x + self.out(ops.matmul(weights, v).swapaxes(1, 2).reshape(batch, length, width))
        return x + self.fc2(ops.relu(self.fc1(self.norm2(x))))


class Transformer(nn.Cell):  # type: ignore[misc]
    """A small causal language model over characters."""

    def __init__(
        self, alphabet: int, width: int = WIDTH, blocks: int = BLOCKS, heads: int = HEADS, context: int = CONTEXT
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(alphabet, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.CellList([Block(width, heads) for _ in range(blocks)])
        self.head = nn.Dense(width, alphabet, has_bias=False)
        self.mask = ms.Tensor(np.triu(np.full((context, context), -1e4, np.float32), 1))

    def construct(self, tokens: Any) -> Any:
        length = tokens.shape[1]
        x = self.tokens(tokens) + self.positions.embedding_table[:length]
        for block in self.blocks:
            x = block(x, self.mask[:length, :length])
        return self.head(x)


class Training:
    """The demo's model and optimizer, with the requested fault built in."""

    def __init__(self, alphabet: int, fault: str | None) -> None:
        if fault == "update_lost_to_rounding":
            raise SettingsError("this fault needs bf16 training, which MindSpore lacks on CPU: use --framework torch")
        ms.set_seed(0)
        self.model, self._fault, self._steps = Transformer(alphabet), fault, 0
        if fault == "audit_slope":
            self.model.blocks[-1].fc1 = DetachedGate(WIDTH, 4 * WIDTH)
            self.model.update_parameters_name()
        self._weights = self.model.trainable_params()
        rate = {"update_too_large": 1.0, "lr_zero": 0.0}.get(fault or "", LEARNING_RATE)
        self.optimizer = nn.Adam(self._weights[: -1 if fault == "not_in_optimizer" else None], rate)
        if fault == "no_gradient":
            self.model.tokens.register_forward_hook(lambda cell, inputs, output: ops.stop_gradient(output))
        self._loss_and_gradients = ms.value_and_grad(self.loss, None, self._weights)
        self._gradients: Any = None

    def loss(self, inputs: Any, targets: Any, counted: Any) -> Any:
        """Return the cross entropy, averaged over each sample's counted tokens and then over the batch."""
        logits = self.model(inputs)
        losses = ops.cross_entropy(logits.reshape(-1, logits.shape[-1]), targets.reshape(-1), reduction="none")
        return ((losses.reshape(counted.shape) * counted).sum(1) / counted.sum(1)).mean()

    def step(self, inputs: Int64s, targets: Int64s) -> float:
        """Run one training step on a batch, and return its loss."""
        counted = ms.Tensor(counted_tokens(inputs.shape, self._fault, self._steps))
        loss, gradients = self._loss_and_gradients(ms.Tensor(inputs, ms.int32), ms.Tensor(targets, ms.int32), counted)
        gradients = ops.clip_by_global_norm(gradients[: len(self.optimizer.parameters)], 1.0)
        if self._fault == "grads_not_cleared" and self._steps:
            gradients = tuple(map(ops.add, self._gradients, gradients))
        self.optimizer(gradients)
        self._gradients, self._steps = gradients, self._steps + 1
        return float(loss.item())
