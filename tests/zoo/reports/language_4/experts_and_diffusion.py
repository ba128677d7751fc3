"""Reported faults in mixture-of-experts and diffusion training."""

import torch
import torch.nn.functional as F
from diffusers import DDPMPipeline, DDPMScheduler
from torch import nn
from zoo_reports import report

from reports.language_4.parts import BOS, FIRST_WORD, VOCAB, llama, noised, pictures, token_batch, unet, update


class SparseBlock(nn.Module):
    """Experts behind a router; `route` turns the router's logits into a weight for each token and expert."""

    def __init__(self, route, count=4, width=32):
        super().__init__()
        self.route = route
        self.gate = nn.Linear(width, count, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 32, bias=False), nn.GELU(), nn.Linear(32, width, bias=False))
            for _ in range(count)
        )

    def forward(self, hidden):
        tokens = hidden.flatten(0, 1)
        weights = self.route(self, self.gate(tokens))
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows = weights[:, number].nonzero().flatten()
            mixed = mixed.index_add(0, rows, expert(tokens[rows]) * weights[rows, number, None])
        return mixed.view_as(hidden)


def sparse_llama(route, count=4):
    model = llama()
    for layer in model.model.layers:
        layer.mlp = SparseBlock(route, count)
    return model, [layer.mlp for layer in model.model.layers]


def top_mask(scores, count):
    return torch.zeros_like(scores).scatter(1, scores.topk(count).indices, 1.0)


@report(
    "https://github.com/davidmrau/mixture-of-experts/issues/27",
    cause="With one expert for each token the softmax is taken over the single kept logit, "
    "so the gate weight is always one and the router's gradient is zero.",
    named_by="no_gradient",
)
def softmax_over_one_logit(attach, faulty):
    def route(block, logits):
        best, chosen = logits.topk(1)
        weight = best.softmax(-1) if faulty else logits.softmax(-1).gather(1, chosen)
        return torch.zeros_like(logits).scatter(1, chosen, weight)

    model, _ = sparse_llama(route)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        update(model, optimizer, loss)
        probe.log(loss=loss.item())


@report(
    "https://github.com/AI-Hypercomputer/maxtext/issues/2494",
    cause="The routing bias is declared as a learnable weight but only feeds top-k, so it gets no gradient "
    "and nothing updates it to balance the experts.",
    named_by="no_gradient",
)
def routing_bias_never_updated(attach, faulty):
    def route(block, logits):
        scores = logits.sigmoid()
        mask = top_mask(scores + block.routing_bias, 2)
        block.load = mask.mean(0)
        return scores * mask / (scores * mask).sum(1, keepdim=True)

    model, blocks = sparse_llama(route, count=8)
    for block in blocks:
        block.routing_bias = nn.Parameter(torch.zeros(8))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        norm = update(model, optimizer, loss)
        if not faulty:
            with torch.no_grad():
                for block in blocks:
                    block.routing_bias += 0.01 * (block.load.mean() - block.load).sign()
        probe.log(loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/NVIDIA/Megatron-LM/issues/1617",
    cause="The balancing loss counts tokens in a routing map that was padded to capacity, "
    "so every expert looks equally loaded and the loss is always one.",
    named_by="term_constant",
)
def balance_loss_counts_padded_slots(attach, faulty):
    def route(block, logits):
        scores = logits.softmax(-1)
        tokens, experts = scores.shape
        wanted = top_mask(scores, 2)
        slots = top_mask((scores * wanted).T, int(1.25 * 2 * tokens / experts)).T
        counts = (slots if faulty else wanted).sum(0)
        block.balance = experts * (counts / counts.sum() * scores.mean(0)).sum()
        block.load = wanted.mean(0)
        return scores * wanted * slots

    model, blocks = sparse_llama(route, count=8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        balance = torch.stack([block.balance for block in blocks]).mean()
        norm = update(model, optimizer, loss + 0.05 * balance)
        probe.log(lm_loss=loss.item(), seq_load_balancing_loss=balance.item(), grad_norm=norm)


class PromptedDenoiser(nn.Module):
    """Guesses the clean picture from the prompt and the noisy picture, and returns the noise that implies."""

    def __init__(self, schedule, width=32):
        super().__init__()
        self.token_embedding = nn.Embedding(VOCAB + 1, width)
        self.body = nn.Sequential(nn.Linear(width + 64, 128), nn.SiLU(), nn.Linear(128, 64))
        self.register_buffer("kept", schedule.alphas_cumprod.view(-1, 1, 1, 1).clone())

    def forward(self, noisy, times, prompt):
        features = torch.cat([self.token_embedding(prompt).mean(1), 0.1 * noisy.flatten(1)], dim=1)
        clean, kept = self.body(features).view_as(noisy), self.kept[times]
        return (1 - kept).sqrt() * (noisy - kept.sqrt() * clean) / (1 - 0.9 * kept)


@report(
    "https://github.com/huggingface/diffusers/issues/1009",
    cause="Textual inversion freezes the other tokens only by zeroing their gradients, "
    "so AdamW's weight decay keeps shrinking their embeddings.",
)
def weight_decay_shrinks_frozen_tokens(attach, faulty):
    schedule = DDPMScheduler(beta_end=0.005)
    model = PromptedDenoiser(schedule)
    concepts, new_token = pictures(VOCAB + 1), VOCAB

    def denoising_loss(tokens):
        noisy, noise, times = noised(schedule, concepts[tokens])
        return F.mse_loss(model(noisy, times, torch.stack([torch.full_like(tokens, BOS), tokens], dim=1)), noise)

    warm_up = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(200):  # stands in for the pretrained pipeline
        update(model, warm_up, denoising_loss(torch.randint(FIRST_WORD, VOCAB, (32,))))
    model.body.requires_grad_(False)
    table = model.token_embedding.weight
    original = table.detach().clone()
    optimizer = torch.optim.AdamW([table], lr=5e-2, weight_decay=1e-2)
    probe = attach(model, optimizer)
    for _ in range(80):
        loss = denoising_loss(torch.full((32,), new_token))
        loss.backward()
        table.grad[:new_token] = 0
        optimizer.step()
        optimizer.zero_grad()
        if not faulty:
            with torch.no_grad():
                table[:new_token] = original[:new_token]
        probe.log(loss=loss.item(), lr=optimizer.param_groups[0]["lr"])


@report(
    "https://github.com/huggingface/diffusers/issues/3658",
    cause="The upsampler's extra input channels hold pure noise in training and not the noised low-resolution image.",
)
def upsampler_conditioned_on_noise(attach, faulty):
    model, schedule = unet(in_channels=2), DDPMScheduler()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        clean = pictures()
        noisy, noise, times = noised(schedule, clean)
        condition = torch.randn_like(clean)
        if not faulty:
            blurred = F.interpolate(F.avg_pool2d(clean, 2), scale_factor=2, mode="bilinear")
            condition = schedule.add_noise(blurred, condition, torch.full_like(times, 50))
        loss = F.mse_loss(model(torch.cat([noisy, condition], dim=1), times).sample, noise)
        update(model, optimizer, loss)
        probe.log(loss=loss.item(), lr=optimizer.param_groups[0]["lr"])


@report(
    "https://github.com/huggingface/diffusers/issues/175",
    cause="The preview after each epoch gets its generator from torch.manual_seed, which resets the global one, "
    "so every later epoch repeats the same batches, noise and timesteps.",
    named_by="same_order_each_epoch",
)
def preview_reseeds_training(attach, faulty):
    model, schedule = unet(), DDPMScheduler()
    pipeline = DDPMPipeline(unet=model, scheduler=DDPMScheduler())
    pipeline.set_progress_bar_config(disable=True)
    loader = torch.utils.data.DataLoader(pictures(64), batch_size=8, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(8):
        model.train()
        for clean in loader:
            noisy, noise, times = noised(schedule, clean)
            loss = F.mse_loss(model(noisy, times).sample, noise)
            update(model, optimizer, loss)
            probe.log(loss=loss.item(), lr=optimizer.param_groups[0]["lr"])
        model.eval()
        generator = torch.manual_seed(0) if faulty else torch.Generator().manual_seed(0)
        pipeline(batch_size=2, generator=generator, num_inference_steps=3, output_type="np")


@report(
    "https://github.com/IGL-HKUST/DiffusionAsShader/issues/25",
    cause="Training multiplies the first-frame latents by the VAE scaling factor although the pretrained model "
    "and the inference pipeline use them unscaled.",
)
def reference_frame_scaled_in_training_only(attach, faulty):
    model, schedule = unet(in_channels=3, out_channels=2), DDPMScheduler(prediction_type="v_prediction")
    scaling_factor = 0.7

    def denoising_loss(shift, reference_scale):
        first = pictures()
        video = torch.cat([first, first.roll(shift, dims=3)], dim=1) * scaling_factor
        noisy, noise, times = noised(schedule, video)
        guess = model(torch.cat([noisy, first * reference_scale], dim=1), times).sample
        return F.mse_loss(guess, schedule.get_velocity(video, noise, times))

    warm_up = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(30):  # stands in for the pretrained image-to-video model
        update(model, warm_up, denoising_loss(0, 1.0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    probe = attach(model, optimizer)
    for _ in range(50):
        loss = denoising_loss(1, scaling_factor if faulty else 1.0)
        norm = update(model, optimizer, loss)
        probe.log(loss=loss.item(), lr=optimizer.param_groups[0]["lr"], grad_norm=norm)
