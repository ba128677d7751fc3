"""Synthetic classes, small networks and a training step in MindSpore."""

import mindspore as ms
import numpy as np
from mindspore import nn


def blobs(count=640, features=16, classes=4):
    y = np.random.randint(classes, size=count)
    centres = 0.6 * np.random.RandomState(7).randn(classes, features)
    return (centres[y] + np.random.randn(count, features)).astype(np.float32), y.astype(np.int32)


def mlp(inputs=16, outputs=4):
    return nn.SequentialCell(nn.Dense(inputs, 32), nn.ReLU(), nn.Dense(32, outputs))


def shuffled(x, y, size=32):
    for rows in np.random.permutation(len(x)).reshape(-1, size):
        yield ms.Tensor(x[rows]), ms.Tensor(y[rows])


def stepper(model, optimizer, criterion):
    gradient = ms.value_and_grad(lambda x, y: criterion(model(x), y), None, optimizer.parameters)

    def step(x, y):
        _, gradients = gradient(x, y)
        optimizer(gradients)

    model.set_train()
    return step


def dense(inputs, hidden, outputs):
    ms.set_context(mode=ms.PYNATIVE_MODE)
    return nn.SequentialCell(nn.Dense(inputs, hidden), nn.ReLU(), nn.Dense(hidden, outputs))
