"""Mixtures of experts and diffusion models."""

import copy

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DConditionModel
from peft import LoraConfig, inject_adapter_in_model
from transformers import CLIPTextConfig, CLIPTextModel, MixtralConfig, MixtralForCausalLM
from zoo_reports import report

from reports.language_2.parts import (
    BOS,
    EOS,
    FIRST_WORD,
    SIZES,
    TOKEN_IDS,
    adamw,
    noised,
    pictures,
    text_batch,
    unet,
    update,
)

EXPERTS, TOP_K = 8, 2


def mixtral():
    config = MixtralConfig(
        **TOKEN_IDS, **SIZES, num_key_value_heads=2, num_local_experts=EXPERTS, num_experts_per_tok=TOP_K
    )
    return MixtralForCausalLM(config)


def balance_loss(router_logits):
    """One when the load is even, larger when it is not."""
    probabilities = router_logits.softmax(-1)
    load = F.one_hot(probabilities.topk(TOP_K).indices, EXPERTS).float().mean((0, 1))
    return EXPERTS * (load * probabilities.mean(0)).sum()


def train_with_balance(attach, balance):
    model = mixtral()
    optimizer = adamw(model, lr=1e-2)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = text_batch(shortest=12, longest=12)["input_ids"]
        output = model(input_ids=ids, output_router_logits=True)
        aux_loss = balance(output.router_logits)
        loss = F.cross_entropy(output.logits[:, :-1].transpose(1, 2), ids[:, 1:]) + 0.05 * aux_loss
        probe.log(loss=loss.item(), aux_loss=aux_loss.item(), grad_norm=update(model, optimizer, loss))


@report(
    "https://github.com/huggingface/transformers/issues/28093",
    cause="The balancing loss is built from the top-k weights without the expert axis, so it is a constant.",
    named_by="term_constant",
)
def balance_loss_is_a_constant(attach, faulty):
    def without_expert_axis(router_logits):
        top = router_logits.topk(TOP_K)
        chosen = F.one_hot(top.indices, EXPERTS).amax(1).float()
        return EXPERTS**2 * (chosen.mean(-1) * top.values.softmax(-1).mean(-1)).mean()

    per_layer = without_expert_axis if faulty else balance_loss
    train_with_balance(attach, lambda layers: torch.stack([per_layer(logits) for logits in layers]).mean())


@report(
    "https://github.com/huggingface/transformers/issues/28255",
    cause="The balancing loss pools all layers, so an expert overloaded in one layer cancels its idleness in another.",
)
def balance_loss_pools_the_layers(attach, faulty):
    def balance(layers):
        pools = [torch.cat(layers)] if faulty else layers
        return torch.stack([balance_loss(logits) for logits in pools]).mean()

    train_with_balance(attach, balance)


class CarryLoss(torch.autograd.Function):
    """Passes a tensor through and makes its backward pass also minimise a side loss."""

    @staticmethod
    def forward(ctx, tensor, side_loss):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


@report(
    "https://github.com/NVIDIA-NeMo/Automodel/issues/1408",
    cause="The tensor that carries the balancing loss into the graph is thrown away, so the loss reaches no router.",
)
def balance_loss_carrier_discarded(attach, faulty):
    model, aux_losses = mixtral(), {}

    def add_balance(gate, inputs, output):
        logits, weights, indices = output
        aux_losses[gate] = balance_loss(logits)
        carrying = CarryLoss.apply(weights, 0.025 * aux_losses[gate])
        return logits, weights if faulty else carrying, indices

    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(add_balance)
    optimizer = adamw(model)
    probe = attach(model, optimizer)
    for _ in range(60):
        loss = model(**text_batch(shortest=12, longest=12)).loss
        aux_loss = torch.stack(list(aux_losses.values())).mean()
        probe.log(loss=loss.item(), aux_loss=aux_loss.item(), grad_norm=update(model, optimizer, loss))


@report(
    "https://github.com/huggingface/diffusers/issues/1429",
    cause="The model and its scheduler use v-prediction but the script takes the noise as the target.",
)
def noise_target_for_a_velocity_model(attach, faulty):
    model, scheduler = unet(), DDPMScheduler(prediction_type="v_prediction")

    def denoising_loss(to_noise):
        clean, _ = pictures(8)
        noisy, noise, timesteps = noised(scheduler, clean)
        target = noise if to_noise else scheduler.get_velocity(clean, noise, timesteps)
        return F.mse_loss(model(noisy, timesteps).sample, target)

    pretraining = adamw(model)
    for _ in range(25):
        update(model, pretraining, denoising_loss(to_noise=False))
    optimizer = adamw(model, lr=1e-3)
    probe = attach(model, optimizer)
    for _ in range(45):
        loss = denoising_loss(to_noise=faulty)
        update(model, optimizer, loss)
        probe.log(loss=loss.item(), lr=optimizer.param_groups[0]["lr"])


@report(
    "https://github.com/huggingface/diffusers/issues/1864",
    cause="The averaging step overwrites its own decay setting, so the decay sticks at one half and little is "
    "averaged.",
)
def moving_average_overwrites_its_decay(attach, faulty):
    model, scheduler, decay = unet(), DDPMScheduler(), 0.9999
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = adamw(model)
    probe = attach(model, optimizer)
    for step in range(1, 61):
        noisy, noise, timesteps = noised(scheduler, pictures(8)[0])
        loss = F.mse_loss(model(noisy, timesteps).sample, noise)
        update(model, optimizer, loss)
        pull = 1 - min(decay, (1 + step) / (10 + step))
        if faulty:
            decay = pull
        for kept, live in zip(average.parameters(), model.parameters(), strict=False):
            kept.lerp_(live.detach(), pull)
        probe.log(loss=loss.item(), lr=optimizer.param_groups[0]["lr"])


@report(
    "https://github.com/kohya-ss/sd-scripts/issues/91",
    cause="With re-entrant checkpointing and frozen embeddings, no gradient reaches the text encoder's LoRA weights.",
    named_by="no_gradient",
)
def checkpointing_starves_text_encoder_lora(attach, faulty):
    encoder = CLIPTextModel(CLIPTextConfig(**TOKEN_IDS, **SIZES, max_position_embeddings=8))
    denoiser = UNet2DConditionModel(
        sample_size=8,
        in_channels=1,
        out_channels=1,
        block_out_channels=(16,),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        cross_attention_dim=32,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    inject_adapter_in_model(LoraConfig(r=4, target_modules=["q_proj", "v_proj", "fc1", "fc2"]), encoder)
    inject_adapter_in_model(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v", "conv2", "conv_out"]), denoiser)
    encoder.gradient_checkpointing_enable({"use_reentrant": True})
    if faulty:  # the library now makes the embeddings' output require a gradient; it did not then
        encoder.disable_input_require_grads()
    model, scheduler = torch.nn.ModuleDict({"text_encoder": encoder, "unet": denoiser}).train(), DDPMScheduler()
    optimizer = adamw(model, lr=5e-3)
    probe = attach(model, optimizer)
    for _ in range(50):
        clean, rows = pictures(8)
        captions = torch.tensor([[BOS, FIRST_WORD + row, EOS] for row in rows.tolist()])
        noisy, noise, timesteps = noised(scheduler, clean)
        loss = F.mse_loss(denoiser(noisy, timesteps, encoder(captions).last_hidden_state).sample, noise)
        update(model, optimizer, loss)
        probe.log(loss=loss.item())


@report(
    "https://github.com/hao-ai-lab/FastVideo/pull/781",
    cause="Both LoRA matrices are initialised at random, so the adapter damages the pretrained model before training.",
    named_by="adapter_starts_random",
)
def lora_b_starts_random(attach, faulty):
    model = unet()

    def flow_loss(brightness):
        clean = brightness * pictures(8)[0]
        noise, sigma = torch.randn_like(clean), torch.rand(len(clean))
        noisy = torch.lerp(clean, noise, sigma.view(-1, 1, 1, 1))
        return F.mse_loss(model(noisy, 1000 * sigma).sample, noise - clean)

    pretraining = adamw(model)
    for _ in range(30):
        update(model, pretraining, flow_loss(1.0))
    layers = ["to_q", "to_k", "to_v", "to_out.0", "conv1", "conv2"]
    inject_adapter_in_model(LoraConfig(r=4, lora_alpha=8, target_modules=layers), model)
    for name, weight in model.named_parameters():
        if faulty and "lora_B" in name:
            torch.nn.init.kaiming_uniform_(weight, a=5**0.5)
    optimizer = adamw(model, lr=2e-3)
    probe = attach(model, optimizer)
    for _ in range(40):
        loss = flow_loss(1.25)
        probe.log(train_loss=loss.item(), grad_norm=update(model, optimizer, loss))
