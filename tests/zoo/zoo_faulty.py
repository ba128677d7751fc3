"""PyTorch programs with a real mistake in them. The thresholds were settled on these."""

import copy
import threading

import torch
from torch import nn, optim
from torch.nn import functional as F
from zoo_cases import faulty
from zoo_tasks import WITH_PASSES, Experts, blobs, fit, fit_scaled, gan, images, layers, lora, regression, text


@faulty("nonfinite", "head.*", at=15)
def a_batch_of_padding(attach):
    task = text()

    def loss(step):
        x, y = task.batch()
        mask = torch.full((y.numel(),), float(step != 15))
        return (F.cross_entropy(task.model(x).flatten(0, 1), y.flatten(), reduction="none") * mask).sum() / mask.sum()

    fit(attach, task, steps=25, loss=loss)


@faulty("nonfinite", "3.bias", at=0)
def square_root_of_a_zero_bias(attach):
    task = blobs()
    nn.init.zeros_(task.model[3].bias)
    fit(attach, task, steps=5, loss=lambda _: task.loss() + 1e-3 * task.model[3].bias.square().sum().sqrt())


@faulty("nonfinite", at=0)
def adam_epsilon_underflows_in_fp16(attach):
    fit(attach, blobs(dtype=torch.float16), steps=5)


@faulty("loss_spike", at=70)
def a_shard_with_shuffled_labels(attach):
    task = blobs(spread=0.5, size=128)
    fit(attach, task, loss=lambda step: task.loss((task.batch()[0], task.batch()[1]) if step == 70 else None))


@faulty("loss_spike", at=50)
def targets_in_another_unit(attach):
    task = regression()

    def loss(step):
        x, y = task.batch()
        return task.loss((x, y * (100 if step == 50 else 1)))

    fit(attach, task, loss=loss)


@faulty("tensor_spike", "temperature", at=45)
def a_penalty_divides_by_a_small_variance(attach):
    task = regression()
    task.model.temperature = nn.Parameter(torch.ones(()))

    def loss(step):
        spread = torch.full((32,), 3.0) if step == 45 else torch.randn(32)  # one batch has a constant feature
        return task.loss() + 1e-5 * task.model.temperature / (spread.var() + 1e-4)

    fit(attach, task, steps=50, loss=loss)


@faulty("grad_spike", "0.weight", at=40)
def an_unnormalised_feature_with_a_bounded_loss(attach):
    task = regression(nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1)))
    task.model[0].weight.data[:, 0] = 0

    def loss(step):
        x, y = task.batch()
        x[:, 0] = 3000 * torch.randn(32) if step == 40 else 0
        return task.loss((x, y))

    fit(attach, task, steps=42, loss=loss)


@faulty("grad_vanishing", "[036].weight", by=(0, 40))
def a_deep_sigmoid_stack(attach):
    task = blobs(layers(16, *[24] * 11, 5, activation=nn.Sigmoid))
    fit(attach, task, task.sgd(), steps=50)


@faulty("grad_below_eps", by=(0, 40))
def a_loss_divided_by_the_dataset_twice(attach):
    task = blobs()
    fit(attach, task, steps=50, loss=lambda _: task.loss() / 50_000**2)


@faulty("grad_below_eps", by=(0, 40))
def epsilon_without_its_minus_sign(attach):
    task = text()
    fit(attach, task, task.adam(eps=1e8), steps=50)


@faulty("stale_second_moment", at=300)
def a_long_run_of_down_weighted_batches(attach):
    task = blobs()
    fit(
        attach,
        task,
        task.adam(1e-4, betas=(0.9, 0.98)),
        310,
        lambda step: task.loss() * (1e-3 if 30 <= step < 300 else 1),
    )


@faulty("update_too_large", by=(0, 15))
def adam_with_the_rate_of_sgd(attach):
    task = text()
    fit(attach, task, task.adam(0.5), steps=30)


@faulty("update_too_large", by=(0, 10))
def a_summed_loss_under_sgd(attach):
    task = regression(size=256)
    fit(attach, task, task.sgd(), 30, lambda _: task.loss() * 256)


@faulty("update_lost_to_rounding", by=(0, 30))
def fine_tuning_in_pure_bf16(attach):
    task = text()
    task.model.bfloat16()
    fit(attach, task, task.adam(2e-5), steps=40)


@faulty("loss_scale_collapse", by=(20, 40))
def activations_overflow_fp16(attach):
    task = blobs()

    def loss(step):
        x, y = task.batch()
        return task.loss((x * (1e6 if step >= 20 else 1), y))

    fit_scaled(attach, task, task.adam(), 50, loss, scale=1024.0)


@faulty("clipped_before_unscale", at=0)
def clipping_scaled_gradients(attach):
    task = blobs()
    fit_scaled(attach, task, task.sgd(), 10, between=lambda _: nn.utils.clip_grad_norm_(task.model.parameters(), 1.0))


@faulty("not_in_optimizer", "7.*", at=0)
def the_head_replaced_after_the_optimizer(attach):
    task = images()
    optimizer = task.adam()
    task.model[7] = nn.Linear(128, 4)
    fit(attach, task, optimizer, steps=30)


@faulty("not_in_optimizer", "0.*", at=0)
def the_model_copied_after_the_optimizer(attach):
    task = blobs()
    optimizer, task.model = task.adam(), copy.deepcopy(task.model)
    fit(attach, task, optimizer, steps=30)


@faulty("not_in_optimizer", "0.*", at=12)
def unfrozen_in_mid_run_and_never_added(attach):
    task = blobs()
    task.model[0].requires_grad_(False)
    fit(attach, task, steps=30, before=lambda step: task.model[0].requires_grad_(step >= 12))


@faulty("no_gradient", "0.*", at=19)
def a_stray_detach(attach):
    task = blobs()
    task.model[1].register_forward_hook(lambda module, x, y: y.detach())
    fit(attach, task, steps=30)


@faulty("no_gradient", "gate.*", at=19)
def a_router_that_only_picks(attach):
    fit(attach, blobs(Experts(4, weighted=False)), steps=30)


@faulty("uninitialised", "*.a.weight", at=0)
def lora_with_both_factors_zero(attach):
    task = lora()
    for block in task.model.blocks:
        nn.init.zeros_(block.attn["qkv"].a.weight)
    fit(attach, task, steps=30)


@faulty("not_updating", "0.weight", at=0)
def an_update_that_rebinds_a_name(attach):
    class Descent(optim.Optimizer):
        def step(self):
            for p in self.param_groups[0]["params"]:
                p = p - self.param_groups[0]["lr"] * p.grad

    task = blobs()
    fit(attach, task, Descent(task.model.parameters(), {"lr": 0.1}), steps=10)


@faulty("lr_zero", at=19)
def a_warm_up_that_is_never_stepped(attach):
    task = lora()
    optim.lr_scheduler.LambdaLR(optimizer := task.adam(), lambda step: step / 100)
    fit(attach, task, optimizer, steps=30)


@faulty("changed_outside_step", at=20)
def ema_weights_left_in_after_validation(attach):
    task = blobs()
    ema = optim.swa_utils.AveragedModel(task.model)

    def after(step):
        ema.update_parameters(task.model)
        if step == 19:
            task.model.load_state_dict(ema.module.state_dict())

    fit(attach, task, steps=40, after=after)


@faulty("grads_not_cleared", at=1)
def the_critic_is_never_cleared(attach):
    gan(attach, 10, clears_critic=False)


@faulty("grads_not_cleared", at=1)
def zero_grad_without_parentheses(attach):
    task = images()
    probe = attach(task.model, optimizer := task.sgd(0.01))
    for _ in range(30):
        optimizer.zero_grad  # noqa: B018
        (loss := task.loss()).backward()
        optimizer.step()
        probe.log(loss=loss)


@faulty("grads_discarded", at=0)
def zero_grad_in_every_micro_batch(attach):
    task = text()
    attach(task.model, optimizer := task.adam())
    for index in range(20):
        optimizer.zero_grad()
        (task.loss() / 4).backward()
        if index % 4 == 3:
            optimizer.step()


@faulty("grads_discarded", at=0)
def zero_grad_just_before_the_step(attach):
    task = blobs()
    fit(attach, task, steps=30, between=lambda _: task.model.zero_grad())


@faulty("accumulation_mismatch", at=0)
def a_step_after_every_micro_batch(attach):
    fit(attach, blobs(), steps=10, accumulation_steps=4)


@faulty("optimizer_state_reset", at=30)
def a_resume_without_the_optimizer(attach):
    task = blobs()
    fit(attach, task, steps=30).stop()
    fit(attach, task, steps=10)


@faulty("optimizer_state_reset", at=25)
def state_cleared_to_change_the_rate(attach):
    task = images()
    optimizer = task.sgd(0.01, momentum=0.9)
    fit(attach, task, optimizer, 40, before=lambda step: step == 25 and optimizer.state.clear())


@faulty("state_inconsistent", "3.weight", at=16)
def logging_code_that_edits_v_in_place(attach):
    task = blobs()
    optimizer = task.adam()
    fit(
        attach,
        task,
        optimizer,
        30,
        after=lambda s: s == 15 and optimizer.state[task.model[3].weight]["exp_avg_sq"].sqrt_().mean(),
    )


@faulty("concurrent_step", at=0)
def two_threads_train_one_model(attach):
    task, meeting = blobs(), threading.Barrier(2)
    optimizers = [task.sgd(), task.sgd()]
    attach(task.model, optimizers)
    task.loss().backward()
    threads = [threading.Thread(target=optimizer.step, args=[meeting.wait]) for optimizer in optimizers]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))


@faulty("eval_mode_training", at=21)
def no_train_call_after_validation(attach):
    task = images()
    fit(attach, task, steps=40, after=lambda step: step == 20 and task.model.eval())


@faulty("memory_growth", by=(0, 140))
def outputs_kept_for_a_metric(attach):
    task, kept = blobs(), []
    task.model[0].register_forward_hook(lambda module, x, y: kept.append(y.detach().repeat(400, 1)))
    fit(attach, task, steps=140)


@faulty("nonfinite", "blocks.1.norm2", at=8)
def a_hand_written_norm_without_epsilon(attach):
    class Norm(nn.Module):
        def forward(self, x):
            return (x - x.mean(-1, keepdim=True)) / (x * self.keep).std(-1, keepdim=True)

    task = text()
    norm = task.model.blocks[1].norm2 = Norm()
    fit(attach, task, steps=12, before=lambda step: setattr(norm, "keep", step != 8), monitors=WITH_PASSES)


@faulty("dead_units", "4", by=(10, 30))
def a_bias_initialised_far_below_zero(attach):
    task = blobs()
    task.model[3].bias.data.normal_(-3, 1.5)
    fit(attach, task, steps=30, monitors=WITH_PASSES)


@faulty("activation_growth", by=(5, 150))
def a_regulariser_with_the_wrong_sign(attach):
    task, seen = blobs(nn.Sequential(*layers(16, 48, 48, 48), nn.LayerNorm(48), nn.Linear(48, 5))), []
    task.model[6].register_forward_hook(lambda module, x, y: seen.append(y.square().mean().log()))
    fit(attach, task, task.adam(1e-2), 150, lambda _: task.loss() - seen.pop(), monitors=WITH_PASSES)


@faulty("attention_logit_growth", "Lookup", by=(5, 200))
def a_learnt_temperature_that_is_never_clamped(attach):
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.log_scale = nn.Parameter(torch.tensor(2.3))

        def forward(self, keys, values):
            return F.scaled_dot_product_attention(self.log_scale.exp() * keys, keys, values, scale=1.0)

    def loss(_):
        keys, values = F.normalize(torch.randn(4, 1, 64, 3), dim=-1), torch.randn(4, 1, 64, 3)
        return F.mse_loss(task.model(keys, values), values)

    task = blobs(Lookup())
    fit(attach, task, task.adam(0.1, weight_decay=0), 200, loss, monitors=WITH_PASSES)
