"""Sound programs with unusual habits."""

import copy

import schedulefree
import torch
import torch.nn.functional as F
from datasets import Dataset
from diffusers import DDPMScheduler
from diffusers.training_utils import EMAModel
from peft import LoraConfig, get_peft_model
from transformers import get_cosine_with_hard_restarts_schedule_with_warmup
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from zoo_reports import healthy

from reports.language_1.parts import (
    BOS,
    IGNORE,
    arguments,
    clipped_loss,
    collate,
    llama,
    make_tokenizer,
    mixtral,
    noised,
    phrase,
    pictures,
    preference_pair,
    pretrained,
    rollout,
    sentence,
    sentence_batch,
    spell,
    token_logps,
    unet,
    update,
    walks,
)


@healthy
def adapters_merged_and_restarted(attach):
    """ReLoRA: every 20 steps the adapters are folded in and drawn afresh, and the optimizer forgets them."""
    model = get_peft_model(pretrained(), LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step % 20 + 1) / 4))
    probe = attach(model, optimizer)
    for step in range(60):
        if step and step % 20 == 0:
            with torch.no_grad():
                for layer in [module for module in model.modules() if hasattr(module, "lora_A")]:
                    layer.base_layer.weight += layer.get_delta_weight("default")
                    layer.reset_lora_parameters("default", True)
            optimizer.state.clear()
        loss = model(**sentence_batch(stride=3)).loss
        update(model, optimizer, loss)
        scheduler.step()
        probe.log(loss=loss.item(), learning_rate=scheduler.get_last_lr()[0])


@healthy
def muon_beside_adamw_with_growing_context(attach):
    """Two optimizers, a head that starts at zero, a padded vocabulary and sequences that lengthen."""
    model = llama(vocab_size=64)
    torch.nn.init.zeros_(model.lm_head.weight)
    matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    optimizers = [torch.optim.Muon(matrices, lr=5e-3), torch.optim.AdamW(rest, lr=6e-3, betas=(0.8, 0.95))]
    probe = attach(model, optimizers)
    for step in range(60):
        length = 8 * 2 ** (step // 20)
        ids = walks(256 // length, length)
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        probe.log(train_loss=loss.item())


@healthy
def schedule_free_with_evaluation_swaps(attach):
    """The optimizer swaps the weights for their average around each evaluation."""
    model = llama()
    held_out = sentence_batch(32)
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=8e-3, warmup_steps=5)
    probe = attach(model, optimizer)
    optimizer.train()
    for step in range(1, 61):
        loss = model(**sentence_batch()).loss
        update(model, optimizer, loss)
        probe.log(loss=loss.item())
        if step % 10 == 0:
            model.eval()
            optimizer.eval()
            with torch.no_grad():
                probe.log(eval_loss=model(**held_out).loss.item())
            model.train()
            optimizer.train()


@healthy
def summed_loss_divided_after_accumulation(attach):
    """Labels are shifted by hand, a varying number of micro-batches is summed, and gradients are then divided."""
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    scheduler = get_cosine_with_hard_restarts_schedule_with_warmup(optimizer, 3, 45, num_cycles=2)
    probe = attach(model, optimizer)
    for _ in range(45):
        total, tokens = 0.0, 0
        while tokens < 130:
            batch = sentence_batch(6)
            logits = model(batch["input_ids"][:, :-1], attention_mask=batch["attention_mask"][:, :-1]).logits
            targets = batch["labels"][:, 1:]
            loss = F.cross_entropy(logits.transpose(1, 2), targets, reduction="sum")
            loss.backward()
            total, tokens = total + loss.item(), tokens + int((targets != IGNORE).sum())
        for parameter in model.parameters():
            parameter.grad /= tokens
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad(set_to_none=False)
        probe.log(loss=total / tokens, lr=scheduler.get_last_lr()[0])


@healthy
def one_layer_trained_at_a_time(attach):
    """LISA: the embedding and head always train, and the one unfrozen layer changes every five steps."""
    model = pretrained(llama(num_hidden_layers=4), steps=25)
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    probe = attach(model, optimizer)
    for step in range(60):
        if step % 5 == 0:
            model.model.layers.requires_grad_(False)
            model.model.layers[int(torch.randint(4, ()))].requires_grad_(True)
        loss = model(**collate([sentence(stride=2) for _ in range(16)])).loss
        norm = update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)


@healthy
def one_word_answers_with_noisy_embeddings(attach):
    """Nearly all labels are masked, the end token pads (masked by position), and NEFTune and checkpointing are on."""
    prompts = [[BOS, *phrase(8, 14)] for _ in range(800)]
    dataset = Dataset.from_dict(
        {
            "prompt": [spell(prompt) for prompt in prompts],
            "completion": [f" w{prompt[-1] % 2} " for prompt in prompts],
        }
    )
    tokenizer = make_tokenizer(pad_token="</s>")
    with arguments(SFTConfig, neftune_noise_alpha=0.2, gradient_checkpointing=True, warmup_steps=10) as args:
        SFTTrainer(
            model=llama(pad_token_id=tokenizer.pad_token_id),
            args=args,
            train_dataset=dataset,
            processing_class=tokenizer,
            callbacks=[attach.callback()],
        ).train()


@healthy
def identity_preference_loss_with_adapters(attach):
    """IPO, whose loss starts at 25, with RMSprop and the adapter-free model as the reference."""
    pairs = [preference_pair() for _ in range(400)]
    dataset = Dataset.from_list(
        [
            {"prompt": spell(prompt), "chosen": f" {spell(chosen[:-1])} ", "rejected": f" {spell(rejected[:-1])} "}
            for prompt, chosen, rejected in pairs
        ]
    )
    settings = {
        "loss_type": "ipo",
        "optim": "rmsprop",
        "max_steps": 40,
        "per_device_train_batch_size": 8,
        "warmup_steps": 5,
    }
    with arguments(DPOConfig, **settings) as args:
        DPOTrainer(
            model=pretrained(),
            args=args,
            train_dataset=dataset,
            processing_class=make_tokenizer(),
            peft_config=LoraConfig(r=8, target_modules="all-linear"),
            callbacks=[attach.callback()],
        ).train()


@healthy
def rollouts_reused_with_a_moving_reference(attach):
    """Each rollout serves two steps, advantages are leave-one-out, and the reference is reset to the policy."""
    policy = pretrained(steps=15).eval()
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=7e-4, weight_decay=0.0)
    probe = attach(policy, optimizer)
    for round_number in range(24):
        if round_number % 8 == 0:
            reference.load_state_dict(policy.state_dict())
        ids, old_logps, rewards = rollout(policy)
        advantages = (rewards - (rewards.sum(1, keepdim=True) - rewards) / 7).view(-1, 1)
        reference_logps = token_logps(reference, ids)[:, -6:]
        for _ in range(2):
            logps = token_logps(policy, ids)[:, -6:]
            gap = reference_logps - logps
            kl = (gap.exp() - gap - 1).mean()
            loss, clip_ratio = clipped_loss(logps, old_logps, advantages)
            update(policy, optimizer, loss + 0.02 * kl)
            probe.log(loss=loss.item(), kl=kl.item(), clip_ratio=clip_ratio, reward=rewards.mean().item())


@healthy
def upcycled_experts_with_frozen_routers(attach):
    """All experts start as copies of one, and the routers stay frozen with no balance loss."""
    model = mixtral(router_aux_loss_coef=0.0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".experts." in name:
                parameter.copy_(parameter[:1].clone())
            parameter.requires_grad_(not name.endswith(".gate.weight"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(50):
        loss = model(**sentence_batch()).loss
        update(model, optimizer, loss)
        probe.log(loss=loss.item())


@healthy
def few_pictures_with_averaged_weights(attach):
    """Five pictures over and over in pairs, offset noise, a zeroed last layer and averaged weights for validation."""
    model = unet()
    torch.nn.init.zeros_(model.conv_out.weight)
    scheduler = DDPMScheduler(prediction_type="v_prediction", rescale_betas_zero_snr=True)
    average = EMAModel(model.parameters(), decay=0.9)
    album, held_out = pictures(5), pictures(16)
    held_noisy, held_noise, held_steps = noised(scheduler, held_out)
    held_target = scheduler.get_velocity(held_out, held_noise, held_steps)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for step in range(1, 81):
        clean, timesteps = album[torch.randperm(5)[:2]], torch.randint(1000, (2,))
        noise = torch.randn_like(clean) + 0.1 * torch.randn(2, 1, 1, 1)
        prediction = model(scheduler.add_noise(clean, noise, timesteps), timesteps).sample
        loss = F.mse_loss(prediction, scheduler.get_velocity(clean, noise, timesteps))
        update(model, optimizer, loss)
        average.step(model.parameters())
        probe.log(loss=loss.item())
        if step % 20 == 0:
            average.store(model.parameters())
            average.copy_to(model.parameters())
            with torch.no_grad():
                probe.log(val_loss=F.mse_loss(model(held_noisy, held_steps).sample, held_target).item())
            average.restore(model.parameters())
