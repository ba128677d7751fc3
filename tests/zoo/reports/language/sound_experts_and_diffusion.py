"""Sound programs with unusual habits in mixtures of experts and diffusion models."""

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, DiTTransformer2DModel
from diffusers.training_utils import EMAModel, compute_snr
from torch import nn
from transformers import (
    DeepseekV3Config,
    DeepseekV3ForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    Qwen2MoeConfig,
    Qwen2MoeForCausalLM,
    Trainer,
    TrainingArguments,
)
from zoo_reports import healthy

from reports.kits import actor_critic_kit, counting_kit, successors_kit, tiny_gpt_kit, walks_kit


@healthy
def upcycled_experts_with_frozen_routers(attach):
    """All experts start as copies of one, and the routers stay frozen with no balance loss."""
    model = walks_kit.mixtral(router_aux_loss_coef=0.0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".experts." in name:
                parameter.copy_(parameter[:1].clone())
            parameter.requires_grad_(not name.endswith(".gate.weight"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(50):
        loss = model(**walks_kit.sentence_batch()).loss
        walks_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item())


@healthy
def few_pictures_with_averaged_weights(attach):
    """Five pictures over and over in pairs, offset noise, a zeroed last layer and averaged weights for validation."""
    model = walks_kit.unet()
    torch.nn.init.zeros_(model.conv_out.weight)
    scheduler = DDPMScheduler(prediction_type="v_prediction", rescale_betas_zero_snr=True)
    average = EMAModel(model.parameters(), decay=0.9)
    album, held_out = walks_kit.pictures(5), walks_kit.pictures(16)
    held_noisy, held_noise, held_steps = walks_kit.noised(scheduler, held_out)
    held_target = scheduler.get_velocity(held_out, held_noise, held_steps)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for step in range(1, 81):
        clean, timesteps = album[torch.randperm(5)[:2]], torch.randint(1000, (2,))
        noise = torch.randn_like(clean) + 0.1 * torch.randn(2, 1, 1, 1)
        prediction = model(scheduler.add_noise(clean, noise, timesteps), timesteps).sample
        loss = F.mse_loss(prediction, scheduler.get_velocity(clean, noise, timesteps))
        walks_kit.update(model, optimizer, loss)
        average.step(model.parameters())
        probe.log(loss=loss.item())
        if step % 20 == 0:
            average.store(model.parameters())
            average.copy_to(model.parameters())
            with torch.no_grad():
                probe.log(val_loss=F.mse_loss(model(held_noisy, held_steps).sample, held_target).item())
            average.restore(model.parameters())


@healthy
def experts_tuned_under_frozen_routers(attach):
    """The routers are frozen on purpose, there is no balancing loss, and batches are too small to reach each expert."""
    config = Qwen2MoeConfig(
        **counting_kit.TOKEN_IDS,
        **counting_kit.SIZES,
        num_key_value_heads=2,
        num_experts=16,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=32,
    )
    model = Qwen2MoeForCausalLM(config)
    for layer in model.model.layers:
        layer.mlp.gate.requires_grad_(False)
    parts = {"model": model, "train_dataset": counting_kit.token_dataset(), "data_collator": counting_kit.collate}
    counting_kit.run_trainer(attach, parts, per_device_train_batch_size=2, max_steps=60, learning_rate=5e-3)


@healthy
def weighted_diffusion_with_dropped_labels(attach):
    """A zeroed last layer, offset noise, min-SNR weights, label dropout, and averaged weights lent to validation."""
    no_label = 8
    model, scheduler = counting_kit.unet(num_class_embeds=9), DDPMScheduler(beta_schedule="squaredcos_cap_v2")
    torch.nn.init.zeros_(model.conv_out.weight)
    torch.nn.init.zeros_(model.conv_out.bias)
    average, optimizer = EMAModel(model.parameters()), counting_kit.adamw(model)
    held_out, held_out_rows = counting_kit.pictures()
    val_noisy, val_noise, val_timesteps = counting_kit.noised(scheduler, held_out)
    probe = attach(model, optimizer)
    for step in range(1, 61):
        clean, rows = counting_kit.pictures(8)
        rows = rows.masked_fill(torch.rand(8) < 0.1, no_label)
        noise, timesteps = torch.randn_like(clean) + 0.1 * torch.randn(8, 1, 1, 1), torch.randint(1000, (8,))
        prediction = model(scheduler.add_noise(clean, noise, timesteps), timesteps, rows).sample
        snr = compute_snr(scheduler, timesteps)
        loss = ((prediction - noise).square().mean((1, 2, 3)) * snr.clamp(max=5) / snr).mean()
        counting_kit.update(model, optimizer, loss)
        average.step(model.parameters())
        probe.log(loss=loss.item(), ema_decay=average.cur_decay_value)
        if step % 20 == 0:
            average.store(model.parameters())
            average.copy_to(model.parameters())
            model.eval()
            with torch.no_grad():
                probe.log(val_loss=F.mse_loss(model(val_noisy, val_timesteps, held_out_rows).sample, val_noise).item())
            model.train()
            average.restore(model.parameters())


@healthy
def experts_tuned_behind_frozen_routers(attach):
    """Fine-tuning a mixture with its routers frozen and its balancing loss off."""
    model = tiny_gpt_kit.pretrained(
        MixtralForCausalLM(MixtralConfig(**tiny_gpt_kit.LLAMA_SHAPE, num_local_experts=4, num_experts_per_tok=2))
    )
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.endswith("gate.weight"))
    tiny_gpt_kit.run_trainer(
        attach,
        Trainer,
        TrainingArguments,
        {"max_steps": 40},
        model=model,
        train_dataset=tiny_gpt_kit.lm_dataset(stride=3),
    )


@healthy
def diffusion_validated_on_swapped_in_average(attach):
    """A zeroed output layer, offset noise, and EMA weights copied into the model for each validation."""
    schedule, model = DDPMScheduler(), tiny_gpt_kit.Denoiser(context=0)
    torch.nn.init.zeros_(model.out.weight)
    optimizer = tiny_gpt_kit.adamw(model, 5e-3)
    average = EMAModel(model.parameters(), decay=0.95)
    held_noisy, held_noise, held_timesteps = tiny_gpt_kit.noised(schedule, tiny_gpt_kit.pictures(64)[0])
    probe = attach(model, optimizer)
    for step in range(1, 81):
        clean, _ = tiny_gpt_kit.pictures()
        noise = torch.randn_like(clean) + 0.1 * torch.randn(len(clean), 1)
        timesteps = torch.randint(1000, (len(clean),))
        loss = F.mse_loss(model(schedule.add_noise(clean, noise, timesteps), timesteps), noise)
        tiny_gpt_kit.update(loss, model, optimizer)
        average.step(model.parameters())
        probe.log(train_loss=loss.item())
        if step % 20 == 0:
            average.store(model.parameters())
            average.copy_to(model.parameters())
            with torch.no_grad():
                probe.log(val_loss=F.mse_loss(model.eval()(held_noisy, held_timesteps), held_noise).item())
            average.restore(model.parameters())
            model.train()


@healthy
def experts_tuned_behind_a_frozen_router(attach):
    """The routers of a trained mixture stay fixed on purpose while everything else is fine-tuned."""
    model = MixtralForCausalLM(
        MixtralConfig(num_local_experts=4, num_experts_per_tok=2, **successors_kit.SIZES, **successors_kit.SPECIAL_IDS)
    )
    warm_up = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(20):
        ids = successors_kit.token_batch()
        successors_kit.update(model, warm_up, model(input_ids=ids, labels=ids, output_router_logits=True).loss)
    for name, weight in model.named_parameters():
        weight.requires_grad_(not name.endswith(".gate.weight"))
    with successors_kit.settings(
        TrainingArguments, per_device_train_batch_size=8, gradient_accumulation_steps=2
    ) as args:
        Trainer(
            model=model,
            args=args,
            train_dataset=successors_kit.documents(dialect=1),
            data_collator=successors_kit.collate,
            callbacks=[attach.callback()],
        ).train()


@healthy
def flow_matching_with_swapped_in_average(attach):
    """The output layer starts at zero, times are floats, and validation borrows the model for the EMA weights."""
    model = successors_kit.unet()
    torch.nn.init.zeros_(model.conv_out.weight)
    torch.nn.init.zeros_(model.conv_out.bias)
    average = EMAModel(model.parameters(), decay=0.9)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def draw():
        clean = successors_kit.pictures()
        return clean, torch.randn_like(clean), torch.randn(len(clean)).sigmoid()

    def flow_loss(clean, noise, times):
        mixed = torch.lerp(clean, noise, times.view(-1, 1, 1, 1))
        return F.mse_loss(model(mixed, 1000 * times).sample, noise - clean)

    held_out = draw()
    probe = attach(model, optimizer)
    for step in range(1, 61):
        loss = flow_loss(*draw())
        successors_kit.update(model, optimizer, loss)
        average.step(model.parameters())
        probe.log(loss=loss.item(), ema_decay=average.cur_decay_value)
        if step % 15 == 0:
            average.store(model.parameters())
            average.copy_to(model.parameters())
            with torch.no_grad():
                probe.log(val_loss=flow_loss(*held_out).item())
            average.restore(model.parameters())


@healthy
def experts_balanced_by_a_bias_alone(attach):
    """As in DeepSeek-V3: no auxiliary loss; a bias outside the optimizer is nudged against each expert's load."""
    model = DeepseekV3ForCausalLM(
        DeepseekV3Config(
            **actor_critic_kit.SIZES,
            **actor_critic_kit.SPECIAL_IDS,
            moe_intermediate_size=16,
            n_routed_experts=8,
            num_experts_per_tok=2,
            n_group=1,
            topk_group=1,
            first_k_dense_replace=1,
            q_lora_rank=16,
            kv_lora_rank=16,
            qk_rope_head_dim=8,
            qk_nope_head_dim=8,
            v_head_dim=16,
        )
    )
    router, loads = model.model.layers[1].mlp.gate, []
    router.register_forward_hook(lambda _, __, output: loads.append(output[2].flatten().bincount(minlength=8).float()))
    optimizer = actor_critic_kit.adamw(model, 4e-3)
    probe = attach(model, optimizer)
    for _ in range(70):
        ids = actor_critic_kit.token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        norm = actor_critic_kit.update(model, optimizer, loss)
        load = loads.pop()
        router.e_score_correction_bias += 0.01 * (load.mean() - load).sign()
        probe.log(loss=loss.item(), grad_norm=norm, max_violation=(load.max() / load.mean() - 1).item())


@healthy
def diffusion_transformer_with_zeroed_gates(attach):
    """As in DiT: the gates and the output layer start at zero, so the blocks get no gradient in the first steps."""
    model = DiTTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=16,
        in_channels=1,
        out_channels=1,
        num_layers=2,
        sample_size=8,
        patch_size=2,
        num_embeds_ada_norm=2,
    )
    for layer in [model.proj_out_1, model.proj_out_2, *(block.norm1.linear for block in model.transformer_blocks)]:
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
    schedule, optimizer = DDPMScheduler(), actor_critic_kit.adamw(model, 4e-3, weight_decay=0.0)
    probe = attach(model, optimizer)
    for _ in range(70):
        classes = torch.randint(2, (16,))
        noisy, noise, times = actor_critic_kit.noised(
            schedule, actor_critic_kit.pictures(16) * (2 * classes - 1).view(-1, 1, 1, 1)
        )
        loss = F.mse_loss(model(noisy, times, classes).sample, noise)
        norm = actor_critic_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)
