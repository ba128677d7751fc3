"""PyTorch programs that were written after the thresholds were settled."""

import copy

import torch
from torch import nn, optim
from torch.nn import functional as F
from zoo_cases import faulty, healthy
from zoo_tasks import Experts, Task, bandit, blobs, fit, fit_scaled, images, layers, lora, regression, text


@faulty("nonfinite")
def advantages_divided_by_their_spread(attach):
    task, loss = bandit(lambda reward: (reward - reward.mean()) / reward.std())
    fit(attach, task, steps=150, loss=loss)


@faulty("nonfinite", "3.weight", at=0)
def weights_from_uninitialised_statistics(attach):
    task = blobs()
    task.model[3].weight.data /= task.model[3].weight.data[:, :1].std(1, keepdim=True, correction=0)
    fit(attach, task, steps=4)


@faulty("loss_spike", at=60)
def images_that_skip_their_normalisation(attach):
    task = images(32)
    task.model[1], task.model[4] = nn.Identity(), nn.Identity()

    def loss(step):
        x, y = task.batch()
        return task.loss((x * 64 + 128 if step == 60 else x, y))

    fit(attach, task, loss=loss)


@faulty("loss_spike", at=120)
def a_shard_from_another_tokeniser(attach):
    task = text(32)
    fit(attach, task, steps=130, loss=lambda step: task.loss([(t + 31 * (step == 120)) % 90 for t in task.batch()]))


@faulty("update_too_large", by=(40, 55))
def a_schedule_that_multiplies_by_the_rate_in_percent(attach):
    task = blobs()
    optimizer = task.adam()
    fit(attach, task, optimizer, 70, before=lambda step: step == 40 and optimizer.param_groups[0].update(lr=3.0))


@faulty("grad_vanishing", "[03].weight", by=(0, 40))
def a_gradient_reversal_weight_in_the_wrong_unit(attach):
    task = blobs()
    task.model[4].register_forward_hook(lambda module, x, y: y.detach() + 1e-8 * (y - y.detach()))
    fit(attach, task, steps=50)


@faulty("update_lost_to_rounding", by=(0, 30))
def sgd_on_fp16_weights(attach):
    task = blobs(dtype=torch.float16)
    fit(attach, task, task.sgd(1e-4), 40)


@faulty("loss_scale_collapse", by=(0, 25))
def a_mask_of_minus_infinity_times_zero(attach):
    task = blobs()

    def loss(step):
        x, y = task.batch()
        return F.cross_entropy(task.model(x) + torch.zeros(5) * -torch.inf, y)

    fit_scaled(attach, task, task.adam(), 40, loss)


@faulty("clipped_before_unscale", by=(0, 4))
def clipping_by_hand_under_a_fused_optimizer(attach):
    task = text()

    def clip(scaler):
        gradients = [p.grad for p in task.model.parameters()]
        torch._foreach_div_(gradients, max(nn.utils.get_total_norm(gradients).item(), 1))

    fit_scaled(attach, task, task.adam(fused=True), 15, between=clip, scale=4096.0)


@faulty("not_in_optimizer", "*.b.weight", at=0)
def adapters_added_after_the_optimizer(attach):
    task = lora()
    fit(attach, task, optim.AdamW(task.model.head.requires_grad_().parameters()), 10)


@faulty("not_in_optimizer", "6.*", at=20)
def the_head_grown_for_new_classes(attach):
    task = blobs()
    fit(attach, task, steps=45, before=lambda step: step == 20 and task.model.__setitem__(6, nn.Linear(48, 8)))


@faulty("no_gradient", "0.*", by=(19, 45))
def a_layer_of_dead_units(attach):
    task = regression(layers(16, 32, 1))
    nn.init.constant_(task.model[0].bias, -20)
    fit(attach, task, steps=50)


@faulty("no_gradient", "tokens.weight", at=19)
def reentrant_checkpointing_of_integer_inputs(attach):
    task = text()
    embed = task.model.tokens.forward
    task.model.tokens.forward = lambda ids: torch.utils.checkpoint.checkpoint(embed, ids, use_reentrant=True)
    fit(attach, task, steps=30)


@faulty("lr_zero", at=29)
def an_epoch_schedule_stepped_every_batch(attach):
    task = images()
    scheduler = optim.lr_scheduler.PolynomialLR(optimizer := task.sgd(), total_iters=10)
    fit(attach, task, optimizer, 50, after=lambda _: scheduler.step())


@faulty("changed_outside_step", "3.weight", at=25)
def a_plot_that_normalises_weights_in_place(attach):
    task = blobs()
    weight = task.model[3].weight
    fit(attach, task, steps=40, after=lambda step: step == 24 and weight.detach().div_(weight.detach().abs().max()))


@faulty("grads_not_cleared", at=1)
def the_other_optimizer_is_cleared(attach):
    task, other = text(), blobs().adam()
    attach(task.model, optimizer := task.adam())
    for index in range(12):
        task.loss().backward()
        if index % 2:
            optimizer.step()
            other.zero_grad()


@faulty("accumulation_mismatch", at=0)
def a_window_counted_from_zero(attach):
    task = blobs()
    attach(task.model, optimizer := task.adam(), accumulation_steps=4)
    for index in range(30):
        task.loss().backward()
        if index % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()


@faulty("optimizer_state_reset", at=20)
def a_fresh_optimizers_state_loaded_each_epoch(attach):
    task = text()
    optimizer = task.adam()
    fit(
        attach,
        task,
        optimizer,
        50,
        before=lambda s: s % 20 == 0 and optimizer.load_state_dict(task.adam().state_dict()),
    )


@faulty("state_inconsistent", "0.weight", at=0)
def the_two_moments_swapped_by_a_converter(attach):
    task = blobs()
    optimizer = task.adam()

    def swap(optimizer, *_):
        for state in optimizer.state.values():
            state["exp_avg"], state["exp_avg_sq"] = state["exp_avg_sq"], state["exp_avg"]

    optimizer.register_step_post_hook(swap)
    fit(attach, task, optimizer, 1)


@faulty("eval_mode_training", at=10)
def sampling_leaves_dropout_off(attach):
    task = blobs()

    def sample(step):
        if step == 9:
            task.model.eval()(task.batch()[0])

    fit(attach, task, steps=20, after=sample)


@healthy
def q_learning_with_a_target_network(attach):
    net = layers(16, 32, 3)
    target = copy.deepcopy(net).requires_grad_(False)

    def loss(step):
        state, action = torch.randn(16, 16), torch.randint(3, (16, 1))
        goal = (state.gather(1, action) > 1) + 0.9 * target(state.roll(1, 1)).amax(1, keepdim=True)
        return F.smooth_l1_loss(net(state).gather(1, action), goal)

    task = Task(nn.ModuleDict({"net": net, "target": target}), None)
    fit(
        attach,
        task,
        task.adam(eps=1.5e-4),
        300,
        loss,
        after=lambda s: s % 50 == 49 and target.load_state_dict(net.state_dict()),
    )


@healthy
def warm_restarts(attach):
    task = images()
    scheduler = optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer := task.sgd(0.1, momentum=0.9), 50)
    fit(attach, task, optimizer, 160, after=lambda _: scheduler.step())


@healthy
def one_cycle_with_moving_betas(attach):
    task = blobs()
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer := task.adam(), 0.03, total_steps=151)
    fit(attach, task, optimizer, 150, after=lambda _: scheduler.step())


@healthy
def a_last_batch_of_three(attach):
    task = blobs(size=64)
    fit(attach, task, steps=200, loss=lambda step: task.loss([t[: 3 if step % 25 == 24 else 64] for t in task.batch()]))


@healthy
def a_mask_put_on_after_each_step(attach):
    task = blobs()
    mask = torch.rand(48, 48) > 0.7
    fit(attach, task, after=lambda _: task.model[3].weight.data.mul_(mask))


@healthy
def a_gradient_penalty(attach):
    task = regression()

    def loss(step):
        x, y = task.batch()
        (slope,) = torch.autograd.grad(task.model(x.requires_grad_()).sum(), x, create_graph=True)
        return task.loss((x, y)) + 0.1 * (slope.norm(dim=1) - 1).square().mean()

    fit(attach, task, loss=loss)


@healthy
def muon_and_adam_side_by_side(attach):
    task = text()
    matrices = [p for p in task.model.blocks.parameters() if p.ndim == 2]
    rest = [p for p in task.model.parameters() if all(p is not q for q in matrices)]
    probe = attach(task.model, optimizers := [optim.Muon(matrices, 0.02), optim.AdamW(rest, 3e-3)])
    for _ in range(60):
        task.model.zero_grad()
        (loss := task.loss()).backward()
        for optimizer in optimizers:
            optimizer.step()
        probe.log(loss=loss)


@healthy
def fp32_master_copies_of_bf16_weights(attach):
    task = blobs(dtype=torch.bfloat16)
    masters = [p.detach().float().requires_grad_() for p in task.model.parameters()]
    probe = attach(task.model, optimizer := optim.Adam(masters, 1e-4))
    for _ in range(60):
        task.model.zero_grad()
        (loss := task.loss()).backward()
        for master, p in zip(masters, task.model.parameters(), strict=True):
            master.grad = p.grad.float()
        optimizer.step()
        for master, p in zip(masters, task.model.parameters(), strict=True):
            p.data.copy_(master)
        probe.log(loss=loss)


@healthy
def a_batch_dropped_now_and_then(attach):
    task = blobs()
    attach(task.model, optimizer := task.adam())
    for index in range(100):
        optimizer.zero_grad()
        task.loss().backward()
        if index % 9 != 4:
            optimizer.step()


@healthy
def layer_scale_from_a_millionth(attach):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch, self.scale = layers(16, 32, 16), nn.Parameter(torch.full((16,), 1e-6))

        def forward(self, x):
            return x + self.scale * self.branch(x)

    task = blobs(nn.Sequential(Block(), Block(), nn.Linear(16, 5)))
    scheduler = optim.lr_scheduler.LinearLR(optimizer := task.adam(1e-3), 0.01, total_iters=80)
    fit(attach, task, optimizer, after=lambda _: scheduler.step())


@healthy
def experts_under_a_fused_scaler(attach):
    task = blobs(Experts(), size=8)
    task.model.forward = torch.autocast("cpu", enabled=False)(task.model.forward)
    fit_scaled(attach, task, task.adam(fused=True), 120)


@healthy
def adam_with_l2_decay_and_amsgrad_on_a_sample_of_steps(attach):
    task = images()
    fit(attach, task, optim.Adam(task.model.parameters(), 1e-2, weight_decay=0.05, amsgrad=True), 200, every=3)
