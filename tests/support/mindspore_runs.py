"""A small real training run on MindSpore, which is its own witness."""

import mindspore as ms
import numpy as np
import oracle
from mindspore import nn

ADAM = {"exp_avg": "moment1", "exp_avg_sq": "moment2"}
X, Y = (ms.Tensor(np.random.default_rng(size).standard_normal((8, size), np.float32)) for size in (6, 3))


class Setup(oracle.Witness):
    def __init__(self, make=nn.Adam, state=ADAM):
        super().__init__()
        ms.set_seed(0)
        self.model = nn.SequentialCell(nn.Dense(6, 24), nn.Tanh(), nn.Dropout(p=0.1), nn.Dense(24, 3)).set_train()
        self.optimizer = make(self.model.trainable_params())
        self.state = state if isinstance(state, dict) else {key: key for key in state.split()}
        self.with_loss = nn.WithLossCell(self.model, nn.MSELoss())
        self.backward = ms.value_and_grad(self.with_loss, None, self.optimizer.parameters)
        self.named = dict(self.model.parameters_and_names())
        self.names = [next(n for n, q in self.named.items() if q is p) for p in self.optimizer.parameters]

    def eager(self, x, y):
        loss, gradients = self.backward(x, y)
        self.optimizer(gradients)
        return loss, gradients

    def train(self, step=None, steps=3, probe=None):
        self.losses = []
        for _ in range(steps):
            self.see("param_pre", self.named)
            loss, gradients = (step or self.eager)(X, Y)
            self.after(gradients)
            self.losses.append(loss.item())
            if probe is not None:
                probe.log(loss=loss)
        return self

    def after(self, gradients):
        self.see("grad", zip(self.names, gradients, strict=True))
        self.see("param_post", self.named)
        for scope, attribute in self.state.items():
            pairs = zip(self.names, getattr(self.optimizer, attribute), strict=True)
            self.see(scope, [(name, t) for name, t in pairs if t.shape != (1,)])  # less AdaFactor's placeholders
        self.step += 1

    def checksums(self):
        return {key: row["checksum"] for key, row in self.rows.items()}


def compiled(setup):
    backward, optimizer = setup.backward, setup.optimizer

    @ms.jit
    def step(x, y):
        loss, gradients = backward(x, y)
        optimizer(gradients)
        return loss, gradients

    return step
