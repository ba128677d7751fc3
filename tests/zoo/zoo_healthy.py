"""PyTorch programs that are sound, however odd their habits. The thresholds were settled on these."""

import copy

import torch
from torch import nn, optim
from torch.nn import functional as F
from zoo_cases import healthy
from zoo_tasks import (
    WITH_PASSES,
    Experts,
    Task,
    bandit,
    blobs,
    fit,
    fit_scaled,
    gan,
    images,
    layers,
    lora,
    regression,
    text,
)


def scheduled(attach, task, optimizer, factor, steps=100, **options):
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, factor)
    fit(attach, task, optimizer, steps, after=lambda _: scheduler.step(), **options)


@healthy
def a_transformer_with_warm_up_decay_and_clipping(attach):
    task = text()
    clip = lambda _: nn.utils.clip_grad_norm_(task.model.parameters(), 1.0)  # noqa: E731
    scheduled(attach, task, task.adam(), lambda step: min(step / 30, (150 - step) / 120), 150, between=clip)


@healthy
def lora_under_a_long_warm_up(attach):
    task = lora()
    scheduled(attach, task, task.adam(1e-4), lambda step: step / 1000)


@healthy
def a_cnn_with_biases_before_batch_norm_and_validation(attach):
    task = images()

    def validate(step):
        if step % 10 == 9:
            with torch.no_grad():
                task.model.eval()
                task.loss()
                task.model.train()

    fit(attach, task, task.sgd(momentum=0.9, weight_decay=1e-4), 150, after=validate)


@healthy
def batch_norm_frozen_late(attach):
    task = images()
    fit(attach, task, before=lambda step: step == 50 and [task.model[i].eval() for i in (1, 4)])


@healthy
def experts_with_tiny_batches(attach):
    fit(attach, blobs(Experts(12), size=3), steps=200)


@healthy
def a_head_that_is_seldom_used(attach):
    task = blobs(nn.ModuleDict({"body": layers(16, 32, 32), "main": nn.Linear(32, 5), "rare": nn.Linear(32, 5)}))

    def loss(step):
        x, y = task.batch()
        return F.cross_entropy(task.model["rare" if step % 40 == 5 else "main"](task.model["body"](x)), y)

    fit(attach, task, steps=150, loss=loss)


@healthy
def a_large_embedding(attach):
    model = nn.Sequential(nn.Embedding(5000, 16), nn.Linear(16, 5))
    task = Task(model, lambda: (ids := (5000 * torch.rand(16) ** 4).long(), ids % 5))
    fit(attach, task, steps=200)


@healthy
def a_gan(attach):
    gan(attach, 200)


@healthy
def a_gan_with_weight_clamping(attach):
    gan(attach, 100, lambda critic: [p.data.clamp_(-0.26, 0.26) for p in critic.parameters()])


@healthy
def reinforce(attach):
    task, loss = bandit()
    fit(attach, task, task.adam(1e-2), 400, loss)


@healthy
def sam(attach):
    task = blobs()
    attach(task.model, optimizer := task.sgd(momentum=0.9), accumulation_steps=1)
    for _ in range(60):
        batch = task.batch()
        task.loss(batch).backward()
        home = copy.deepcopy(task.model.state_dict())
        for p in task.model.parameters():
            p.data += 0.05 * p.grad
        optimizer.zero_grad()
        task.loss(batch).backward()
        task.model.load_state_dict(home)
        optimizer.step()
        optimizer.zero_grad()


@healthy
def adversarial_training(attach):
    task = images()
    attach(task.model, optimizer := task.adam())
    for _ in range(40):
        x, y = task.batch()
        for _ in range(3):
            task.loss((x.requires_grad_(), y)).backward()
            x = (x + 0.02 * x.grad.sign()).detach()
        optimizer.zero_grad()
        task.loss((x, y)).backward()
        optimizer.step()


@healthy
def a_scaler_that_starts_far_too_high(attach):
    task = text()

    def clip(scaler):
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(task.model.parameters(), 0.5)

    fit_scaled(attach, task, optimizer := task.adam(), 100, between=clip, scale=2.0**34)


@healthy
def accumulation_with_a_short_last_window(attach):
    task = blobs()
    probe = attach(task.model, optimizer := task.adam(), accumulation_steps=4)
    for _ in range(15):
        for index in range(10):
            (loss := task.loss() / 4).backward()
            if index % 4 == 3 or index == 9:
                optimizer.step()
                for p in task.model.parameters():
                    p.grad.data.zero_()
            probe.log(loss=loss)


@healthy
def attention_with_a_key_bias(attach):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v, self.out = (nn.Linear(4, 4 + (i == 3)) for i in range(4))

        def forward(self, x):
            x = x.view(-1, 4, 4)
            return self.out(F.scaled_dot_product_attention(self.q(x), self.k(x), self.v(x)).mean(1))

    fit(attach, blobs(Attention()))


@healthy
def full_batch_descent_to_convergence(attach):
    task = regression(layers(16, 64, 1, activation=nn.Tanh), size=12)
    batch = task.batch()
    fit(attach, task, task.adam(1e-2, weight_decay=0), 900, lambda _: task.loss(batch))


@healthy
def a_hinge_loss_that_reaches_zero(attach):
    task = blobs(layers(16, 32, 5), spread=0.1)
    task.criterion = F.multi_margin_loss
    fit(attach, task, task.adam(1e-2), 200)


@healthy
def easy_classes_in_tiny_batches(attach):
    task = blobs(size=2, spread=0.6)
    fit(attach, task, steps=500)


@healthy
def a_correct_resume(attach):
    task = blobs()
    fit(attach, task, first := task.adam(), 30).stop()
    task.model = copy.deepcopy(task.model)
    (second := task.adam()).load_state_dict(first.state_dict())
    fit(attach, task, second, 30)


@healthy
def bf16_autocast(attach):
    task = text()
    fit(attach, task, task.adam(2e-5), 50, torch.autocast("cpu", torch.bfloat16)(lambda _: task.loss()))


@healthy
def pure_bf16_at_a_rate_that_suits_it(attach):
    task = blobs(dtype=torch.bfloat16)
    scheduled(attach, task, task.adam(), lambda step: min(step / 20, (100 - step) / 80))


@healthy
def a_far_target(attach):
    task = regression(nn.Linear(16, 1), scale=300)
    fit(attach, task, task.sgd(0.02))


@healthy
def gradual_unfreezing(attach):
    task = blobs()
    task.model[:4].requires_grad_(False)
    optimizer = task.adam()

    def unfreeze(step):
        if step in (30, 60):
            optimizer.add_param_group({"params": task.model[3 if step == 30 else 0].requires_grad_().parameters()})

    fit(attach, task, optimizer, before=unfreeze)


@healthy
def lbfgs(attach):
    task = regression(size=200)
    batch, optimizer = task.batch(), optim.LBFGS(task.model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    probe = attach(task.model, optimizer)

    def closure():
        optimizer.zero_grad()
        (loss := task.loss(batch)).backward()
        return loss

    for _ in range(40):
        probe.log(loss=optimizer.step(closure))


@healthy
def a_transformer_under_the_deep_monitors(attach):
    task = text()
    fit(attach, task, task.adam(1e-2), monitors=WITH_PASSES)


@healthy
def sparse_rectifiers_in_tiny_batches(attach):
    task = blobs(size=2)
    task.model[3].bias.data.fill_(-0.2)
    fit(attach, task, steps=60, monitors=WITH_PASSES)


@healthy
def outputs_that_grow_to_meet_large_targets(attach):
    task = regression(nn.Linear(16, 1), scale=3000)
    fit(attach, task, task.sgd(0.002), monitors=WITH_PASSES)


@healthy
def a_causal_mask_of_minus_infinity(attach):
    encoder = nn.TransformerEncoderLayer(4, 2, 16, batch_first=True)
    mask = nn.Transformer.generate_square_subsequent_mask(4)
    encoder.register_forward_pre_hook(lambda _, args: (args[0], mask))
    task = blobs(nn.Sequential(nn.Unflatten(1, (4, 4)), encoder, nn.Flatten(), nn.Linear(16, 5)))
    fit(attach, task, steps=40, monitors=WITH_PASSES)
