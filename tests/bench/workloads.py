"""The models that the benchmarks train, and the floor that they are compared with."""

import statistics
import time

import numpy as np
import torch

SIZES = {
    "wide": {"alphabet": 8192, "width": 512, "blocks": 8, "heads": 8, "context": 128},
    "deep": {"alphabet": 128, "width": 32, "blocks": 80, "heads": 2, "context": 128},
    "narrow": {"alphabet": 128, "width": 128, "blocks": 2, "heads": 2, "context": 128},
    "tiny": {"alphabet": 16, "width": 8, "blocks": 1, "heads": 1, "context": 8},
}


def cpu_seconds(work):
    """Of all threads of the process."""
    start = time.process_time()
    work()
    return time.process_time() - start


class TorchWorkload:
    """A whole training step on a few tokens, so that little noise hides the monitor's share."""

    def __init__(self, size, dtype="float32", clip=False, shape=(1, 4)):
        from trainprobe.adapters.torch.demo import Transformer

        torch.manual_seed(0)
        self.model = Transformer(**SIZES[size]).to(getattr(torch, dtype))
        self.parameters = list(self.model.parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, 1e-4, fused=True)
        self.alphabet, self.clip, self.shape = SIZES[size]["alphabet"], clip, shape
        self.step()

    def step(self, shape=None):
        tokens = torch.randint(self.alphabet, shape or self.shape)
        self.optimizer.zero_grad(set_to_none=False)
        torch.nn.functional.cross_entropy(self.model(tokens).flatten(0, 1).float(), tokens.flatten()).backward()
        if self.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.optimizer.step()

    def tensors(self):
        """The five tensors of each parameter, in the order in which a step shows them."""
        weights = [p.detach() for p in self.parameters]
        state = [[self.optimizer.state[p][key] for p in self.parameters] for key in ("exp_avg", "exp_avg_sq")]
        return [*weights, *(p.grad for p in self.parameters), *state[0], *state[1], *weights]


class MindSporeWorkload:
    """The optimizer's step alone, on two sets of gradients in turn: a PyNative backward pass is slow and noisy."""

    def __init__(self, size, dtype="float32", clip=False):
        import mindspore as ms

        from trainprobe.adapters.mindspore.demo import Transformer

        ms.set_seed(0)
        self.model = Transformer(**SIZES[size])
        self.parameters = self.model.trainable_params()
        self.optimizer = ms.nn.AdamWeightDecay(self.parameters, 1e-4)
        random = np.random.default_rng(0)
        self.gradients = [
            tuple(ms.Tensor(random.standard_normal(p.shape, np.float32) / 100) for p in self.parameters) for _ in "ab"
        ]
        self.step()

    def step(self):
        self.gradients.reverse()
        self.optimizer(self.gradients[0])
        self.parameters[-1].asnumpy()

    def tensors(self):
        lists = self.parameters, self.gradients[0], self.optimizer.moments1, self.optimizer.moments2, self.parameters
        return [torch.from_numpy(tensor.asnumpy()) for tensors in lists for tensor in tensors]


WORKLOADS = {"torch": TorchWorkload, "mindspore": MindSporeWorkload}


def floor_seconds(workload, repeats=5):
    times = []
    for _ in range(repeats):
        workload.step()
        tensors = workload.tensors()
        times.append(cpu_seconds(lambda tensors=tensors: list(map(torch.sum, tensors))))
    return statistics.median(times)
