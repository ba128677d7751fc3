"""Mixtures of experts and diffusion models."""

import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler, DDPMScheduler
from diffusers.training_utils import compute_snr
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.utils.checkpoint import checkpoint
from zoo_reports import report

from reports.language_3.parts import (
    BOS,
    FIRST_WORD,
    VOCAB,
    Block,
    Denoiser,
    TinyGPT,
    adamw,
    dense_mlp,
    next_token_loss,
    noised,
    pictures,
    update,
    walks,
)

EXPERTS, TOP_K = 6, 2


class Mixture(nn.Module):
    """Sends each token to the experts that `route` picks."""

    def __init__(self, width):
        super().__init__()
        self.gate = nn.Linear(width, EXPERTS, bias=False)
        self.experts = nn.ModuleList(dense_mlp(width) for _ in range(EXPERTS))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, picks = self.route(self.gate(tokens))
        out = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(picks == number)
            out = out.index_add(0, rows, expert(tokens[rows]) * weights[rows, slots, None])
        return out.view_as(x)


def load_of(picks):
    return torch.bincount(picks.flatten(), minlength=EXPERTS) / picks.numel()


class CarryAuxLoss(torch.autograd.Function):
    """Passes a tensor through, and starts the backward pass of an auxiliary loss when its gradient arrives."""

    @staticmethod
    def forward(ctx, carrier, aux_loss):
        return carrier.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


@report(
    "https://github.com/NVIDIA-NeMo/Automodel/pull/1412",
    cause="The tensor that carries the balancing loss into the graph is discarded, so that loss gives no gradient.",
)
def balancing_loss_never_attached(attach, faulty):
    class Layer(Mixture):
        def route(self, logits):
            probabilities = logits.softmax(-1)
            weights, picks = probabilities.topk(TOP_K)
            aux_loss = EXPERTS * (load_of(picks) * probabilities.mean(0)).sum()
            self.aux_loss = aux_loss.item()
            carrier = CarryAuxLoss.apply(weights, 0.02 * aux_loss)
            return weights if faulty else carrier, picks

    model = TinyGPT(Layer)
    optimizer = adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(70):
        loss = next_token_loss(model, walks(16, 17))
        norm = update(loss, model, optimizer)
        probe.log(loss=loss.item(), grad_norm=norm, aux_loss=sum(block.mlp.aux_loss for block in model.blocks) / 2)


@report(
    "https://github.com/mindspore-ai/hyper-parallel/issues/752",
    cause="The balancing loss broadcasts expert loads against top-k slot scores, so it does not depend on the loads.",
    named_by="term_constant",
)
def balancing_loss_blind_to_load(attach, faulty):
    class Layer(Mixture):
        def route(self, logits):
            weights, picks = logits.softmax(-1).topk(TOP_K)
            shares = weights / weights.sum(-1, keepdim=True)
            if faulty:
                products = load_of(picks)[:, None] * shares.mean(0)
            else:
                mass = torch.zeros(EXPERTS).index_add(0, picks.flatten(), shares.flatten()) / len(picks)
                products = load_of(picks) * mass
            self.aux_loss = EXPERTS * products.sum()
            return weights, picks

    model = TinyGPT(Layer)
    optimizer = adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(70):
        loss = next_token_loss(model, walks(16, 17))
        aux_loss = sum(block.mlp.aux_loss for block in model.blocks) / 2
        norm = update(loss + 0.05 * aux_loss, model, optimizer)
        probe.log(loss=loss.item(), grad_norm=norm, aux_loss=aux_loss.item())


@report(
    "https://github.com/PaddlePaddle/PaddleFleet/pull/329",
    cause="The balancing bias, meant only for choosing experts, is also included in the weights of their outputs.",
)
def selection_bias_leaks_into_weights(attach, faulty):
    class Layer(Mixture):
        def __init__(self, width):
            super().__init__(width)
            self.register_buffer("correction", torch.zeros(EXPERTS))

        def route(self, logits):
            scores = logits.sigmoid()
            corrected, picks = (scores + self.correction).topk(TOP_K)
            weights = corrected if faulty else scores.gather(1, picks)
            self.load = load_of(picks)
            return weights / weights.sum(-1, keepdim=True), picks

    model = TinyGPT(Layer)
    optimizer = adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(70):
        loss = next_token_loss(model, walks(16, 17))
        norm = update(loss, model, optimizer)
        for block in model.blocks:
            block.mlp.correction += 0.01 * torch.sign(1 / EXPERTS - block.mlp.load)
        probe.log(loss=loss.item(), grad_norm=norm)


def train_velocity(attach, schedule, weight_of):
    model = Denoiser(context=0)
    optimizer = adamw(model)
    probe = attach(model, optimizer)
    for _ in range(80):
        clean, _ = pictures(64)
        noisy, noise, timesteps = noised(schedule, clean)
        errors = F.mse_loss(model(noisy, timesteps), schedule.get_velocity(clean, noise, timesteps), reduction="none")
        loss = (errors.mean(1) * weight_of(compute_snr(schedule, timesteps))).mean()
        update(loss, model, optimizer)
        probe.log(train_loss=loss.item())


@report(
    "https://github.com/huggingface/diffusers/issues/5654",
    cause="The min-SNR weight for v-prediction adds one to the SNR in the numerator too, overweighting noisy steps.",
)
def min_snr_weight_miswritten(attach, faulty):
    def weight_of(snr):
        return (snr + 1 if faulty else snr).clamp(max=5.0) / (snr + 1)

    train_velocity(attach, DDPMScheduler(prediction_type="v_prediction"), weight_of)


@report(
    "https://github.com/huggingface/diffusers/pull/5096",
    cause="The min-SNR weight divides by the SNR, which is zero at the last step of a zero-terminal-SNR schedule.",
    named_by="nonfinite",
)
def min_snr_divides_by_zero(attach, faulty):
    def weight_of(snr):
        return snr.clamp(max=5.0) / (snr if faulty else snr + 1)

    train_velocity(attach, DDIMScheduler(prediction_type="v_prediction", rescale_betas_zero_snr=True), weight_of)


class TextToPicture(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, 32)
        self.text_encoder = nn.ModuleList(Block(32, dense_mlp) for _ in range(2))
        self.unet = Denoiser()
        self.checkpointing = None

    def forward(self, noisy, timesteps, captions):
        x = self.embedding(captions)
        for block in self.text_encoder:
            x = checkpoint(block, x, **self.checkpointing) if self.checkpointing else block(x)
        return self.unet(noisy, timesteps, x[:, -1])


def captioned_loss(model, schedule, new_subjects=True):
    clean, kinds = pictures()
    if new_subjects:
        clean, kinds = clean.roll(3, 1), kinds + 4
    captions = torch.stack([torch.full_like(kinds, BOS), walks(len(kinds), 1)[:, 0], FIRST_WORD + kinds], 1)
    noisy, noise, timesteps = noised(schedule, clean)
    return F.mse_loss(model(noisy, timesteps, captions), noise)


def text_to_picture_with_lora(schedule, targets):
    model = TextToPicture()
    optimizer = adamw(model, 5e-3)
    for _ in range(60):
        update(captioned_loss(model, schedule, new_subjects=False), model, optimizer)
    return inject_adapter_in_model(LoraConfig(r=4, lora_alpha=4, target_modules=targets), model)


@report(
    "https://github.com/cloneofsimo/lora/issues/26",
    cause="Re-entrant checkpointing behind frozen embeddings gives the text encoder's LoRA weights no gradient.",
    named_by="no_gradient",
)
def checkpointing_starves_text_lora(attach, faulty):
    schedule = DDPMScheduler()
    model = text_to_picture_with_lora(schedule, ["qkv", "out", "middle", "context"])
    model.checkpointing = {"use_reentrant": faulty}
    optimizer = adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(70):
        loss = captioned_loss(model, schedule)
        update(loss, model, optimizer)
        probe.log(loss=loss.item())


@report(
    "https://github.com/huggingface/diffusers/pull/6599",
    cause="The embeddings' learning rate is zeroed once at the pivot and the scheduler restores it on the next step.",
)
def pivot_freeze_lasts_one_step(attach, faulty):
    schedule, pivot = DDPMScheduler(), 35
    model = text_to_picture_with_lora(schedule, ["middle", "context", "pixels"])
    adapters = [p for p in model.parameters() if p.requires_grad]
    table = model.embedding.weight.requires_grad_()
    is_new_token = torch.zeros(VOCAB, 1)
    is_new_token[FIRST_WORD + 4 : FIRST_WORD + 8] = 1
    table.register_hook(lambda gradient: gradient * is_new_token)
    optimizer = torch.optim.AdamW([{"params": adapters}, {"params": [table], "weight_decay": 0.0}], lr=5e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    probe = attach(model, optimizer)
    for step in range(70):
        if step == pivot or (step > pivot and not faulty):
            optimizer.param_groups[1]["lr"] = 0.0
        loss = captioned_loss(model, schedule)
        update(loss, model, optimizer)
        scheduler.step()
        probe.log(loss=loss.item(), lr=scheduler.get_last_lr()[0])
