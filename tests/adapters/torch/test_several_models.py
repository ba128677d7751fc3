"""Models that train side by side, in threads or in turns. Each keeps its own loss, batches and bad steps."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

import trainprobe

STEPS = 6


class Learner:
    def __init__(self, seed, bad_step=None):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
        self.optimizer, self.losses = torch.optim.Adam(self.model.parameters()), []
        self.batches, self.offset = torch.randn(STEPS, 16, 4), 100 * seed
        if bad_step is not None:
            self.batches[bad_step, 3, 0] = torch.nan

    def backward(self, step, meet=lambda: None):
        self.optimizer.zero_grad(), meet()
        output = self.model(self.batches[step])
        output.register_hook(lambda _: (meet(), None)[1])
        (loss := output.square().mean() + self.offset).backward()
        self.losses.append(loss.item())

    def train(self, meet=lambda: None, without=None):
        for step in (step for step in range(STEPS) if step != without):
            self.backward(step, meet), meet()
            self.optimizer.step(), meet()
        return self

    def bits(self):
        return {name: tensor.tolist() for name, tensor in self.model.state_dict().items()}


def in_threads(learners):
    barrier = threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda learner: learner.train(barrier.wait), learners))


def in_turns(learners):
    for step in range(STEPS):
        for learner in learners:
            learner.backward(step)
        for learner in learners:
            learner.optimizer.step()


@contextlib.contextmanager
def attached(learners, folder, is_shared, **settings):
    """Give each learner's folder and optimizer label."""
    with contextlib.ExitStack() as probes:
        for index, own in enumerate([learners] if is_shared else [[learner] for learner in learners]):
            models = {f"model{place}": learner.model for place, learner in enumerate(own)}
            optimizers = [learner.optimizer for learner in own]
            probes.enter_context(trainprobe.attach(models, optimizers, out=folder / str(index), **settings))
        yield [(folder / "0", "0"), (folder / "0", "1") if is_shared else (folder / "1", "0")]


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("loop", [in_threads, in_turns])
def test_each_has_its_own_loss(tmp_path, loop, is_shared):
    with attached(learners := [Learner(0), Learner(1)], tmp_path, is_shared, strict=True) as places:
        loop(learners)
    for learner, (folder, label) in zip(learners, places, strict=True):
        assert trainprobe.load(folder).steps(optimizer=label).loss.tolist() == learner.losses


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("loop", [in_threads, in_turns])
@pytest.mark.parametrize("spoilt", [0, 1])
def test_skip_leaves_the_other_model_alone(tmp_path, loop, is_shared, spoilt):
    learners = [Learner(index, 3 if index == spoilt else None) for index in range(2)]
    with attached(learners, tmp_path, is_shared, bad_step="skip", strict=True) as places:
        loop(learners)
    for index, (learner, (folder, label)) in enumerate(zip(learners, places, strict=True)):
        assert learner.bits() == Learner(index).train(without=3 if index == spoilt else None).bits()
        found = trainprobe.load(folder).findings().query(f"rule == 'bad_step' and optimizer == '{label}'")
        assert ["Row 3 of the batch causes it" in message for message in found.message] == [True] * (index == spoilt)


def test_a_step_for_passes_of_another_thread_is_still_judged(out):
    learner = Learner(0, 3)
    with trainprobe.attach(learner.model, learner.optimizer, out=out, bad_step="skip", strict=True):
        for step in range(STEPS):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(learner.backward, step).result()
            learner.optimizer.step()
    assert learner.bits() == Learner(0).train(without=3).bits()


def test_a_generators_batch_is_not_the_discriminators(out):
    generator, critic = nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
    of_generator, of_critic = torch.optim.Adam(generator.parameters()), torch.optim.Adam(critic.parameters())
    with trainprobe.attach(critic, of_critic, out=out, strict=True):
        for real in torch.randn(5, 16, 8):
            of_critic.zero_grad()
            fake = generator(torch.randn(16, 4)).detach()
            (functional.softplus(-critic(real)) + functional.softplus(critic(fake))).mean().backward()
            of_critic.step(), of_generator.zero_grad()
            functional.softplus(-critic(generator(torch.randn(12, 4)))).mean().backward()
            of_generator.step()
    rows = trainprobe.load(out).batches()
    assert [(row.step, row.shape[0]) for row in rows.itertuples()] == [(step // 2, 16) for step in range(10)]
