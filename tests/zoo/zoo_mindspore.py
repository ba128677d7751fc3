"""MindSpore programs, faulty and healthy. The thresholds were settled on these."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from zoo_cases import faulty, healthy


class Blobs:
    """Five classes, and a model whose layers are 0, 3 and 5."""

    def __init__(self):
        ms.set_seed(int(np.random.randint(1 << 20)))
        parts = nn.Dense(16, 48), nn.ReLU(), nn.Dropout(p=0.1), nn.Dense(48, 48), nn.ReLU(), nn.Dense(48, 5)
        self.model = nn.SequentialCell(*parts).set_train()
        self.weights, self.centres = self.model.trainable_params(), 0.6 * np.random.randn(5, 16)

    def batch(self, scale=1.0):
        labels = np.random.randint(5, size=32)
        return ms.Tensor(scale * (self.centres[labels] + np.random.randn(32, 16)), ms.float32), ms.Tensor(
            labels, ms.int32
        )

    def loss(self, x, y):
        return ops.cross_entropy(self.model(x), y)

    def backward(self, scale=1.0):
        return ms.value_and_grad(self.loss, None, self.weights)(*self.batch(scale))


def fit(attach, task, optimizer, steps=40, backward=None, **settings):
    probe = attach(task.model, optimizer, **settings)
    for step in range(steps):
        loss, gradients = backward(step) if backward else task.backward()
        optimizer(gradients)
        probe.log(loss=loss)
    return probe


def added(*passes):
    return passes[-1][0], tuple(
        ops.addn(list(parts)) / len(passes) for parts in zip(*(p[1] for p in passes), strict=True)
    )


@faulty("not_updating", "0.weight", at=0)
def mint_adam_on_cpu(attach):
    task = Blobs()
    fit(attach, task, ms.mint.optim.Adam(task.weights), 12)


@faulty("nonfinite", at=7)
def ms_a_batch_normalised_by_a_zero(attach):
    task = Blobs()
    fit(attach, task, nn.Adam(task.weights), 12, lambda step: task.backward(np.inf if step == 7 else 1))


@faulty("grads_not_cleared", at=1)
def ms_an_accumulator_that_is_never_reset(attach):
    task = Blobs()
    totals = [ops.zeros_like(weight) for weight in task.weights]

    def backward(step):
        for _ in range(2):
            loss, gradients = task.backward()
            totals[:] = map(ops.add, totals, gradients)
        return loss, tuple(totals)

    fit(attach, task, nn.Adam(task.weights), 6, backward)


@faulty("optimizer_state_reset", at=10)
def ms_a_checkpoint_of_the_network_alone(attach):
    task = Blobs()
    fit(attach, task, nn.Adam(task.weights), 10).stop()
    fit(attach, task, nn.Adam(task.weights), 5)


@healthy
def ms_accumulation_and_clipping(attach):
    task = Blobs()

    def backward(step):
        loss, gradients = added(*(task.backward() for _ in range(3)))
        return loss, ops.clip_by_global_norm(gradients, 0.5)

    fit(attach, task, nn.AdamWeightDecay(task.weights, 3e-3, weight_decay=0.01), 40, backward, accumulation_steps=3)


@healthy
def ms_a_compiled_step_with_warm_up(attach):
    task = Blobs()
    optimizer = nn.Momentum(task.weights, nn.WarmUpLR(0.05, 15), 0.9)
    cell = nn.TrainOneStepCell(nn.WithLossCell(task.model, nn.CrossEntropyLoss()), optimizer).set_train()
    probe, step = attach(task.model, optimizer), ms.jit(cell)
    for _ in range(80):
        probe.log(loss=step(*task.batch()))


@faulty("dead_units", "4", by=(10, 30))
def ms_a_bias_initialised_far_below_zero(attach):
    task = Blobs()
    task.model[3].bias.set_data(ms.Tensor(np.random.normal(-3, 1.5, 48), ms.float32))
    fit(attach, task, nn.Adam(task.weights), 20, monitors=["grad", "activation"])
