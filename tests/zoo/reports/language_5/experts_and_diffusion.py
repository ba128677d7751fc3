"""Reported faults in mixture-of-experts and diffusion training."""

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler
from diffusers.schedulers.scheduling_ddpm import rescale_zero_terminal_snr
from diffusers.training_utils import EMAModel
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from zoo_reports import report

from reports.language_5.parts import (
    adamw,
    collate,
    document,
    flow_loss,
    llama,
    mixtral,
    noised,
    pictures,
    pretrained_unet,
    token_batch,
    unet,
    update,
    with_picture_lora,
)


def balance_loss(probabilities, picked):
    count = probabilities.shape[-1]
    return count * (F.one_hot(picked, count).float().mean((0, 1)) * probabilities.mean(0)).sum()


class Experts(nn.Module):
    """Four small experts, of which each token uses two; the layer keeps its balancing loss for the loop to read."""

    def __init__(self, width=32, count=4):
        super().__init__()
        self.gate = nn.Linear(width, count, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 48, bias=False), nn.SiLU(), nn.Linear(48, width, bias=False))
            for _ in range(count)
        )

    def forward(self, states):
        tokens = states.flatten(0, 1)
        probabilities = self.gate(tokens).softmax(-1)
        weights, picked = probabilities.topk(2)
        self.aux_loss = balance_loss(probabilities, picked)
        output = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(picked == number)
            output = output.index_add(0, rows, expert(tokens[rows]) * weights[rows, slots, None])
        return output.view_as(states)


def llama_with(make_block):
    model = llama()
    for layer in model.model.layers:
        layer.mlp = make_block()
    return model


@report(
    "https://github.com/hpcaitech/ColossalAI/pull/1633",
    cause="The auxiliary loss is recorded inside an activation checkpoint, where it has no graph, so it is added to "
    "the loss but cannot be backpropagated.",
    named_by="term_without_gradient",
)
def auxiliary_loss_recorded_inside_checkpoint(attach, faulty):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.moe = Experts()

        def compute(self, states):
            return self.moe(states), self.moe.aux_loss

        def forward(self, states):
            output, returned = checkpoint(self.compute, states, use_reentrant=True)
            self.aux_loss = self.moe.aux_loss.detach() if faulty else returned
            return output

    model = llama_with(Checkpointed)
    optimizer = adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        auxiliary = sum(layer.mlp.aux_loss for layer in model.model.layers)
        loss = loss + 0.01 * auxiliary
        update(model, optimizer, loss)
        probe.log(loss=loss.item(), aux_loss=auxiliary.item())


@report(
    "https://github.com/paiml/aprender/pull/2162",
    cause="The balancing loss averages router probabilities over the selected experts only, not the full softmax.",
)
def balancing_loss_over_selected_experts_only(attach, faulty):
    model = mixtral(num_local_experts=8, intermediate_size=32)
    optimizer = adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = token_batch()
        output = model(input_ids=ids, output_router_logits=True)
        auxiliary = 0
        for logits in output.router_logits:
            probabilities = logits.softmax(-1)
            weights, picked = probabilities.topk(2)
            if faulty:
                probabilities = torch.zeros_like(probabilities).scatter(1, picked, weights)
            auxiliary = auxiliary + balance_loss(probabilities, picked) / 2
        loss = F.cross_entropy(output.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()) + 0.01 * auxiliary
        update(model, optimizer, loss)
        probe.log(loss=loss.item(), load_balance_loss=auxiliary.item())


@report(
    "https://github.com/jingyaogong/minimind/issues/140",
    cause="The gate computes its load-balancing loss, but the training loop never adds it to the loss.",
)
def auxiliary_loss_never_added(attach, faulty):
    model = llama_with(Experts)
    optimizer = adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(70):
        ids = token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        if not faulty:
            loss = loss + 0.01 * sum(layer.mlp.aux_loss for layer in model.model.layers)
        update(model, optimizer, loss)
        probe.log(loss=loss.item(), lr=optimizer.param_groups[0]["lr"])


@report(
    "https://github.com/NVIDIA/Megatron-LM/issues/1984",
    cause="The routing loss counts every token, so in post-training the padding is balanced along with the text.",
)
def routing_loss_counts_padding(attach, faulty):
    model = mixtral()
    optimizer = adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        batch = collate([{"input_ids": document(3, 12)} for _ in range(11)] + [{"input_ids": document(24, 32)}])
        labels = batch.pop("labels")
        output = model(**batch, output_router_logits=True)
        routing = load_balancing_loss_func(output.router_logits, 4, 2, None if faulty else batch["attention_mask"])
        loss = F.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        norm = update(model, optimizer, loss + 0.01 * routing)
        probe.log(lm_loss=loss.item(), load_balancing_loss=routing.item(), grad_norm=norm)


@report(
    "https://github.com/KellerJordan/Muon/issues/65",
    cause="The grouped expert kernel is forward-only, so the routed experts get no gradient and the model learns "
    "through the shared expert and attention alone.",
    named_by="audit_slope",
)
def grouped_expert_kernel_is_forward_only(attach, faulty):
    class TokenRouted(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_proj_w = nn.Parameter(0.02 * torch.randn(4, 32, 32))
            self.up_proj_w = nn.Parameter(0.02 * torch.randn(4, 32, 32))
            self.down_proj_w = nn.Parameter(0.01 * torch.randn(4, 32, 32))
            self.shared = nn.Sequential(nn.Linear(32, 32, bias=False), nn.SiLU(), nn.Linear(32, 32, bias=False))

        def forward(self, states):
            with torch.set_grad_enabled(torch.is_grad_enabled() and not faulty):
                routed = torch.zeros_like(states)
                for number in range(4):
                    mine = self.routes == number
                    hidden = F.silu(states[mine] @ self.gate_proj_w[number]) * (states[mine] @ self.up_proj_w[number])
                    routed[mine] = hidden @ self.down_proj_w[number]
            return routed + self.shared(states)

    def route(_, inputs):
        for layer in model.model.layers:
            layer.mlp.routes = inputs[0] % 4

    model = llama_with(TokenRouted)
    model.model.embed_tokens.register_forward_pre_hook(route)
    optimizer = adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        norm = update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/roboterax/video-prediction-policy/pull/15",
    cause="The diffusion wrapper returns the loss where its caller expects the target, so the output is regressed "
    "onto the value of the loss.",
)
def loss_returned_in_place_of_target(attach, faulty):
    model = nn.Sequential(nn.Linear(16 + 4 + 1, 96), nn.GELU(), nn.Linear(96, 96), nn.GELU(), nn.Linear(96, 16))
    expert = torch.randn(4, 16) / 4

    def diffusion_loss(state, actions):
        sigma = (1.2 * torch.randn(len(actions), 1) - 0.7).exp()
        spread = (sigma**2 + 0.25).sqrt()
        noisy = actions + sigma * torch.randn_like(actions)
        output = model(torch.cat([noisy / spread, state, sigma.log() / 4], dim=1))
        target = (actions - 0.25 / spread**2 * noisy) / (0.5 * sigma / spread)
        return (output - target).square().mean() if faulty else target, output

    optimizer = adamw(model)
    probe = attach(model, optimizer)
    for _ in range(80):
        state = torch.randn(64, 4)
        target, output = diffusion_loss(state, (state @ expert).tanh())
        loss = (output - target).square().mean()
        update(model, optimizer, loss)
        probe.log(action_loss=loss.item())


@report(
    "https://github.com/huggingface/diffusers/issues/5783",
    cause="The script builds an averaged copy of the network but never steps it, so the averaged weights it "
    "validates and saves stay as they began.",
    named_by="copy_stale",
)
def averaged_weights_never_stepped(attach, faulty):
    model, schedule = unet(), DDPMScheduler()
    average, optimizer = EMAModel(model.parameters()), adamw(model)
    probe = attach(model, optimizer)
    for step in range(1, 61):
        noisy, noise, times = noised(schedule, pictures())
        loss = F.mse_loss(model(noisy, times).sample, noise)
        update(model, optimizer, loss)
        if not faulty:
            average.step(model.parameters())
        probe.log(train_loss=loss.item())
        if step % 20 == 0:
            average.store(model.parameters())
            average.copy_to(model.parameters())
            with torch.no_grad():
                model.eval()(torch.randn(2, 1, 8, 8), 999)
            average.restore(model.parameters())
            model.train()
    average.copy_to(model.parameters())


@report(
    "https://github.com/kohya-ss/sd-scripts/issues/1263",
    cause="The table of signal-to-noise ratios is computed before the betas are rescaled to zero terminal SNR, so "
    "the Min-SNR weights belong to another schedule.",
)
def snr_table_from_the_unscaled_schedule(attach, faulty):
    schedule = DDPMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", prediction_type="v_prediction"
    )
    before = schedule.alphas_cumprod
    schedule.alphas_cumprod = (1 - rescale_zero_terminal_snr(schedule.betas)).cumprod(0)
    signal = before if faulty else schedule.alphas_cumprod
    all_snr = signal / (1 - signal)
    model = unet()
    optimizer = adamw(model)
    probe = attach(model, optimizer)
    for _ in range(60):
        clean = pictures()
        noisy, noise, times = noised(schedule, clean)
        errors = (model(noisy, times).sample - schedule.get_velocity(clean, noise, times)).square().mean((1, 2, 3))
        loss = (errors * all_snr[times].clamp(max=5) / (all_snr[times] + 1)).mean()
        update(model, optimizer, loss)
        probe.log(loss=loss.item())


@report(
    "https://github.com/tdrussell/diffusion-pipe/issues/350",
    cause="A scaled-fp8 checkpoint loads without its scale factors, so the adapter is trained on a base model whose "
    "weights are all at the wrong scale.",
)
def fp8_checkpoint_loaded_without_scales(attach, faulty):
    base = pretrained_unet()
    with torch.no_grad():
        for name, weight in base.named_parameters():
            if name.endswith(("conv1.weight", "conv2.weight")):
                scale = weight.abs().max() / 448
                stored = (weight / scale).to(torch.float8_e4m3fn)
                weight.copy_(stored.float() if faulty else stored.float() * scale)
    model = with_picture_lora(base)
    optimizer = adamw(model)
    probe = attach(model, optimizer)
    for _ in range(45):
        loss = flow_loss(model, -pictures())
        norm = update(model, optimizer, loss)
        probe.log(**{"train/loss": loss.item(), "train/grad_norm": norm})


@report(
    "https://github.com/NewBieAI-Lab/NewbieLoraTrainer/issues/3",
    cause="Latents are multiplied by the autoencoder's scaling factor without its shift factor being subtracted.",
)
def latent_shift_ignored(attach, faulty):
    scaling_factor, shift_factor = 0.3611, 0.1159
    model = with_picture_lora(pretrained_unet(channels=4))
    optimizer = adamw(model)
    probe = attach(model, optimizer)
    for _ in range(45):
        encoded = -pictures(channels=4) / scaling_factor + shift_factor  # Stands in for the autoencoder's output.
        latents = (encoded if faulty else encoded - shift_factor) * scaling_factor
        loss = flow_loss(model, latents)
        update(model, optimizer, loss)
        probe.log(loss=loss.item(), learning_rate=optimizer.param_groups[0]["lr"])
