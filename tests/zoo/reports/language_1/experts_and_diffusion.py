"""Faults of mixture-of-experts and diffusion training."""

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler
from diffusers.training_utils import compute_snr
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModel, Trainer
from zoo_reports import report

from reports.language_1.parts import (
    BOS,
    EOS,
    FIRST_WORD,
    PAD,
    VOCAB,
    Denoiser,
    llama,
    mixtral,
    noised,
    pictures,
    run_trainer,
    sentence_dataset,
    unet,
    update,
    walks,
)


def balance_loss(router_logits, top_k):
    probabilities = router_logits.softmax(-1)
    experts = probabilities.shape[-1]
    share = F.one_hot(probabilities.topk(top_k).indices, experts).float().mean((0, 1))
    return experts * (share * probabilities.mean(0)).sum()


class TopOneExperts(nn.Module):
    def __init__(self, renormalize, width=32, experts=4):
        super().__init__()
        self.renormalize = renormalize
        self.gate = nn.Linear(width, experts, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)) for _ in range(experts)
        )

    def forward(self, hidden):
        tokens = hidden.flatten(0, 1)
        logits = self.gate(tokens)
        weight, choice = logits.softmax(-1).topk(1)
        if self.renormalize:
            weight = weight / (weight.sum(-1, keepdim=True) + 1e-20)
        self.aux_loss = balance_loss(logits, top_k=1)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            routed = choice[:, 0] == number
            mixed[routed] = weight[routed] * expert(tokens[routed])
        return mixed.view_as(hidden)


@report(
    "https://github.com/jingyaogong/minimind/issues/858",
    cause="A single chosen expert's weight is normalized to one, so only the balance loss ever reaches the router.",
    named_by="softmax_misapplied",
)
def top_one_weight_normalized_away(attach, faulty):
    model = llama()
    for layer in model.model.layers:
        layer.mlp = TopOneExperts(renormalize=faulty)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = walks(16, 16)
        logits_loss = model(input_ids=ids, labels=ids).loss
        aux_loss = 5e-4 * sum(layer.mlp.aux_loss for layer in model.model.layers)
        loss = logits_loss + aux_loss
        update(model, optimizer, loss)
        probe.log(loss=loss.item(), logits_loss=logits_loss.item(), aux_loss=aux_loss.item())


@report(
    "https://github.com/huggingface/transformers/issues/45120",
    cause="Routers hand probabilities to a balance loss that takes a softmax again, which leaves it nearly flat.",
    named_by="softmax_misapplied",
)
def balance_loss_takes_softmax_twice(attach, faulty):
    class BalancingTrainer(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs, output_router_logits=True)
            real = inputs["attention_mask"].flatten().bool()
            recorded = [logits.softmax(-1) if faulty else logits for logits in outputs.router_logits]
            loss = outputs.loss + 0.1 * sum(balance_loss(layer[real], top_k=2) for layer in recorded)
            return (loss, outputs) if return_outputs else loss

    model = mixtral(num_local_experts=8, router_aux_loss_coef=0.0)
    run_trainer(attach, model, sentence_dataset(), kind=BalancingTrainer)


@report(
    "https://github.com/huggingface/transformers/issues/31464",
    cause="The balance loss pools the routers of all layers, so one layer's imbalance hides behind another's.",
)
def balance_loss_pooled_over_layers(attach, faulty):
    model = mixtral(num_hidden_layers=4, router_aux_loss_coef=0.0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(50):
        ids = walks(12, 16)
        outputs = model(input_ids=ids, labels=ids, output_router_logits=True)
        layers = [torch.cat(outputs.router_logits)] if faulty else outputs.router_logits
        aux_loss = torch.stack([balance_loss(logits, top_k=2) for logits in layers]).mean()
        loss = outputs.loss + 0.1 * aux_loss
        update(model, optimizer, loss)
        probe.log(loss=loss.item(), aux_loss=aux_loss.item())


@report(
    "https://github.com/huggingface/diffusers/pull/8466",
    cause="For velocity targets one is added to the Min-SNR weight instead of to its denominator.",
)
def min_snr_weight_wrong_for_velocity(attach, faulty):
    model = unet()
    scheduler = DDPMScheduler(prediction_type="v_prediction")
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        clean = pictures(16)
        noisy, noise, timesteps = noised(scheduler, clean)
        snr = compute_snr(scheduler, timesteps)
        weights = snr.clamp(max=5.0) / snr + 1 if faulty else snr.clamp(max=5.0) / (snr + 1)
        errors = (model(noisy, timesteps).sample - scheduler.get_velocity(clean, noise, timesteps)) ** 2
        loss = (errors.mean((1, 2, 3)) * weights).mean()
        update(model, optimizer, loss)
        probe.log(train_loss=loss.item())


@report(
    "https://github.com/huggingface/diffusers/pull/8910",
    cause="Training latents are scaled without subtracting the autoencoder's shift, which decoding adds back.",
)
def latent_shift_not_subtracted(attach, faulty):
    shift_factor, scaling_factor = 0.0609, 1.5305

    def encode(images):
        return images / scaling_factor + shift_factor + 0.01 * torch.randn_like(images)

    model = unet()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        latents = encode(pictures(16))
        latents = (latents if faulty else latents - shift_factor) * scaling_factor
        noise, sigmas = torch.randn_like(latents), torch.randn(16, 1, 1, 1).sigmoid()
        prediction = model((1 - sigmas) * latents + sigmas * noise, 1000 * sigmas.flatten()).sample
        loss = F.mse_loss(prediction, noise - latents)
        update(model, optimizer, loss)
        probe.log(loss=loss.item())


def pretrained_denoiser(scheduler, kinds, contexts=None):
    """A denoiser that knows the first `kinds` kinds of picture."""
    model = Denoiser(context=0 if contexts is None else contexts.shape[1])
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(200):
        drawn = torch.randint(kinds, (32,))
        clean = pictures(32, drawn)
        noisy, _, timesteps = noised(scheduler, clean)
        context = [] if contexts is None else [contexts[drawn]]
        update(model, optimizer, F.mse_loss(model(noisy, timesteps, *context), clean))
    return model.requires_grad_(False)


@report(
    "https://github.com/nvidia-cosmos/cosmos-predict2.5/pull/15",
    cause="Adapters are added before the weights are initialized, which leaves both LoRA factors at zero for good.",
    named_by="uninitialised",
)
def both_lora_factors_start_at_zero(attach, faulty):
    scheduler = DDPMScheduler(prediction_type="sample")
    checkpoint = pretrained_denoiser(scheduler, kinds=2).state_dict()
    adapters = LoraConfig(r=4, lora_alpha=8, target_modules=["enter", "middle", "leave"])
    model = Denoiser()
    if faulty:
        inject_adapter_in_model(adapters, model)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(checkpoint.get(name.replace(".base_layer", ""), torch.zeros(())))
    if not faulty:
        inject_adapter_in_model(adapters, model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        clean = pictures(16, torch.randint(2, 4, (16,)))
        noisy, _, timesteps = noised(scheduler, clean)
        loss = F.mse_loss(model(noisy, timesteps), clean)
        update(model, optimizer, loss)
        probe.log(loss=loss.item())


@report(
    "https://github.com/huggingface/diffusers/issues/507",
    cause="Other tokens are frozen only by zeroing their gradients, so weight decay still changes the whole table.",
)
def textual_inversion_decays_every_token(attach, faulty):
    encoder = CLIPTextModel(
        CLIPTextConfig(
            vocab_size=VOCAB,
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            max_position_embeddings=8,
            pad_token_id=PAD,
            bos_token_id=BOS,
            eos_token_id=EOS,
        )
    ).requires_grad_(False)

    def describe(words):
        return encoder(torch.tensor([[BOS, word, EOS] for word in words])).last_hidden_state[:, 1]

    scheduler = DDPMScheduler(prediction_type="sample")
    denoiser = pretrained_denoiser(scheduler, kinds=4, contexts=describe(range(FIRST_WORD, FIRST_WORD + 4)))
    placeholder = VOCAB - 1
    others = torch.arange(VOCAB) != placeholder
    table = encoder.get_input_embeddings().weight.requires_grad_(True)
    original = table.detach().clone()
    optimizer = torch.optim.AdamW([table], lr=5e-3, weight_decay=1e-2)
    probe = attach(encoder, optimizer)
    for _ in range(60):
        clean = pictures(16, torch.full((16,), 3))
        noisy, _, timesteps = noised(scheduler, clean)
        loss = F.mse_loss(denoiser(noisy, timesteps, describe([placeholder] * 16)), clean)
        loss.backward()
        table.grad[others] = 0
        optimizer.step()
        optimizer.zero_grad()
        if not faulty:
            with torch.no_grad():
                table[others] = original[others]
        probe.log(loss=loss.item())
