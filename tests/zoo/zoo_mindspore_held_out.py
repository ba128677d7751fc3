"""MindSpore programs that were written after the thresholds were settled."""

import mindspore as ms
from mindspore import nn, ops
from mindspore.experimental import optim
from zoo_cases import faulty, healthy
from zoo_mindspore import Blobs, added, fit


@faulty("grads_discarded", at=0)
def ms_an_accumulator_that_assigns(attach):
    task = Blobs()
    fit(attach, task, nn.Adam(task.weights), 6, lambda _: [task.backward() for _ in range(4)][-1])


@faulty("no_gradient", "0.*", at=19)
def ms_stop_gradient_left_in(attach):
    task = Blobs()
    task.model[1].register_forward_hook(lambda cell, x, y: ops.stop_gradient(y))
    fit(attach, task, optim.AdamW(task.weights), 25)


@faulty("eval_mode_training", at=8)
def ms_no_set_train_after_evaluation(attach):
    task = Blobs()
    fit(attach, task, nn.SGD(task.weights), 15, lambda step: task.model.set_train(step < 8) and task.backward())


@faulty("not_in_optimizer", "5.*", at=0)
def ms_a_filter_that_leaves_out_the_head(attach):
    task = Blobs()

    def backward(step):
        loss, gradients = task.backward()
        return loss, gradients[:4]

    fit(attach, task, nn.Adam(task.weights[:4]), 25, backward)


@healthy
def ms_a_fixed_loss_scale(attach):
    task = Blobs()
    scaled = ms.value_and_grad(lambda x, y: task.loss(x, y) * 1024, None, task.weights)
    fit(attach, task, nn.Adam(task.weights, loss_scale=1024.0), 50, lambda _: scaled(*task.batch()))


@healthy
def ms_rmsprop_on_a_frozen_body(attach):
    task = Blobs()
    for weight in task.weights[:2]:
        weight.requires_grad = False
    task.weights = task.weights[2:]
    fit(attach, task, nn.RMSProp(task.weights, 1e-3), 50, lambda _: added(task.backward(), task.backward()))
