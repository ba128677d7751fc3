"""Public reports whose cause lay in diffusion training."""

import copy

import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler, DDPMPipeline, DDPMScheduler, UNet2DConditionModel
from diffusers.schedulers.scheduling_ddpm import rescale_zero_terminal_snr
from diffusers.training_utils import EMAModel, compute_snr
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModel
from zoo_reports import report

from reports.kits import actor_critic_kit, counting_kit, successors_kit, tiny_gpt_kit, walks_kit


@report(
    "https://github.com/huggingface/diffusers/pull/8466",
    cause="For velocity targets one is added to the Min-SNR weight instead of to its denominator.",
)
def min_snr_weight_wrong_for_velocity(attach, faulty):
    model = walks_kit.unet()
    scheduler = DDPMScheduler(prediction_type="v_prediction")
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        clean = walks_kit.pictures(16)
        noisy, noise, timesteps = walks_kit.noised(scheduler, clean)
        snr = compute_snr(scheduler, timesteps)
        weights = snr.clamp(max=5.0) / snr + 1 if faulty else snr.clamp(max=5.0) / (snr + 1)
        errors = (model(noisy, timesteps).sample - scheduler.get_velocity(clean, noise, timesteps)) ** 2
        loss = (errors.mean((1, 2, 3)) * weights).mean()
        walks_kit.update(model, optimizer, loss)
        probe.log(train_loss=loss.item())


@report(
    "https://github.com/huggingface/diffusers/pull/8910",
    cause="Training latents are scaled without subtracting the autoencoder's shift, which decoding adds back.",
)
def latent_shift_not_subtracted(attach, faulty):
    shift_factor, scaling_factor = 0.0609, 1.5305

    def encode(images):
        return images / scaling_factor + shift_factor + 0.01 * torch.randn_like(images)

    model = walks_kit.unet()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        latents = encode(walks_kit.pictures(16))
        latents = (latents if faulty else latents - shift_factor) * scaling_factor
        noise, sigmas = torch.randn_like(latents), torch.randn(16, 1, 1, 1).sigmoid()
        prediction = model((1 - sigmas) * latents + sigmas * noise, 1000 * sigmas.flatten()).sample
        loss = F.mse_loss(prediction, noise - latents)
        walks_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item())


@report(
    "https://github.com/nvidia-cosmos/cosmos-predict2.5/pull/15",
    cause="Adapters are added before the weights are initialized, which leaves both LoRA factors at zero for good.",
    named_by="uninitialised",
)
def both_lora_factors_start_at_zero(attach, faulty):
    scheduler = DDPMScheduler(prediction_type="sample")
    checkpoint = walks_kit.pretrained_denoiser(scheduler, kinds=2).state_dict()
    adapters = LoraConfig(r=4, lora_alpha=8, target_modules=["enter", "middle", "leave"])
    model = walks_kit.Denoiser()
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
        clean = walks_kit.pictures(16, torch.randint(2, 4, (16,)))
        noisy, _, timesteps = walks_kit.noised(scheduler, clean)
        loss = F.mse_loss(model(noisy, timesteps), clean)
        walks_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item())


@report(
    "https://github.com/huggingface/diffusers/issues/507",
    cause="Other tokens are frozen only by zeroing their gradients, so weight decay still changes the whole table.",
)
def textual_inversion_decays_every_token(attach, faulty):
    encoder = CLIPTextModel(
        CLIPTextConfig(
            vocab_size=walks_kit.VOCAB,
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            max_position_embeddings=8,
            pad_token_id=walks_kit.PAD,
            bos_token_id=walks_kit.BOS,
            eos_token_id=walks_kit.EOS,
        )
    ).requires_grad_(False)

    def describe(words):
        return encoder(torch.tensor([[walks_kit.BOS, word, walks_kit.EOS] for word in words])).last_hidden_state[:, 1]

    scheduler = DDPMScheduler(prediction_type="sample")
    denoiser = walks_kit.pretrained_denoiser(
        scheduler, kinds=4, contexts=describe(range(walks_kit.FIRST_WORD, walks_kit.FIRST_WORD + 4))
    )
    placeholder = walks_kit.VOCAB - 1
    others = torch.arange(walks_kit.VOCAB) != placeholder
    table = encoder.get_input_embeddings().weight.requires_grad_(True)
    original = table.detach().clone()
    optimizer = torch.optim.AdamW([table], lr=5e-3, weight_decay=1e-2)
    probe = attach(encoder, optimizer)
    for _ in range(60):
        clean = walks_kit.pictures(16, torch.full((16,), 3))
        noisy, _, timesteps = walks_kit.noised(scheduler, clean)
        loss = F.mse_loss(denoiser(noisy, timesteps, describe([placeholder] * 16)), clean)
        loss.backward()
        table.grad[others] = 0
        optimizer.step()
        optimizer.zero_grad()
        if not faulty:
            with torch.no_grad():
                table[others] = original[others]
        probe.log(loss=loss.item())


@report(
    "https://github.com/huggingface/diffusers/issues/1429",
    cause="The model and its scheduler use v-prediction but the script takes the noise as the target.",
)
def noise_target_for_a_velocity_model(attach, faulty):
    model, scheduler = counting_kit.unet(), DDPMScheduler(prediction_type="v_prediction")

    def denoising_loss(to_noise):
        clean, _ = counting_kit.pictures(8)
        noisy, noise, timesteps = counting_kit.noised(scheduler, clean)
        target = noise if to_noise else scheduler.get_velocity(clean, noise, timesteps)
        return F.mse_loss(model(noisy, timesteps).sample, target)

    pretraining = counting_kit.adamw(model)
    for _ in range(25):
        counting_kit.update(model, pretraining, denoising_loss(to_noise=False))
    optimizer = counting_kit.adamw(model, lr=1e-3)
    probe = attach(model, optimizer)
    for _ in range(45):
        loss = denoising_loss(to_noise=faulty)
        counting_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), lr=optimizer.param_groups[0]["lr"])


@report(
    "https://github.com/huggingface/diffusers/issues/1864",
    cause="The averaging step overwrites its own decay setting, so the decay sticks at one half and little is "
    "averaged.",
)
def moving_average_overwrites_its_decay(attach, faulty):
    model, scheduler, decay = counting_kit.unet(), DDPMScheduler(), 0.9999
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = counting_kit.adamw(model)
    probe = attach(model, optimizer)
    for step in range(1, 61):
        noisy, noise, timesteps = counting_kit.noised(scheduler, counting_kit.pictures(8)[0])
        loss = F.mse_loss(model(noisy, timesteps).sample, noise)
        counting_kit.update(model, optimizer, loss)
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
    encoder = CLIPTextModel(CLIPTextConfig(**counting_kit.TOKEN_IDS, **counting_kit.SIZES, max_position_embeddings=8))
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
    optimizer = counting_kit.adamw(model, lr=5e-3)
    probe = attach(model, optimizer)
    for _ in range(50):
        clean, rows = counting_kit.pictures(8)
        captions = torch.tensor(
            [[counting_kit.BOS, counting_kit.FIRST_WORD + row, counting_kit.EOS] for row in rows.tolist()]
        )
        noisy, noise, timesteps = counting_kit.noised(scheduler, clean)
        loss = F.mse_loss(denoiser(noisy, timesteps, encoder(captions).last_hidden_state).sample, noise)
        counting_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item())


@report(
    "https://github.com/hao-ai-lab/FastVideo/pull/781",
    cause="Both LoRA matrices are initialised at random, so the adapter damages the pretrained model before training.",
    named_by="adapter_starts_random",
)
def lora_b_starts_random(attach, faulty):
    model = counting_kit.unet()

    def flow_loss(brightness):
        clean = brightness * counting_kit.pictures(8)[0]
        noise, sigma = torch.randn_like(clean), torch.rand(len(clean))
        noisy = torch.lerp(clean, noise, sigma.view(-1, 1, 1, 1))
        return F.mse_loss(model(noisy, 1000 * sigma).sample, noise - clean)

    pretraining = counting_kit.adamw(model)
    for _ in range(30):
        counting_kit.update(model, pretraining, flow_loss(1.0))
    layers = ["to_q", "to_k", "to_v", "to_out.0", "conv1", "conv2"]
    inject_adapter_in_model(LoraConfig(r=4, lora_alpha=8, target_modules=layers), model)
    for name, weight in model.named_parameters():
        if faulty and "lora_B" in name:
            torch.nn.init.kaiming_uniform_(weight, a=5**0.5)
    optimizer = counting_kit.adamw(model, lr=2e-3)
    probe = attach(model, optimizer)
    for _ in range(40):
        loss = flow_loss(1.25)
        probe.log(train_loss=loss.item(), grad_norm=counting_kit.update(model, optimizer, loss))


@report(
    "https://github.com/huggingface/diffusers/issues/5654",
    cause="The min-SNR weight for v-prediction adds one to the SNR in the numerator too, overweighting noisy steps.",
)
def min_snr_weight_miswritten(attach, faulty):
    def weight_of(snr):
        return (snr + 1 if faulty else snr).clamp(max=5.0) / (snr + 1)

    tiny_gpt_kit.train_velocity(attach, DDPMScheduler(prediction_type="v_prediction"), weight_of)


@report(
    "https://github.com/huggingface/diffusers/pull/5096",
    cause="The min-SNR weight divides by the SNR, which is zero at the last step of a zero-terminal-SNR schedule.",
    named_by="nonfinite",
)
def min_snr_divides_by_zero(attach, faulty):
    def weight_of(snr):
        return snr.clamp(max=5.0) / (snr if faulty else snr + 1)

    tiny_gpt_kit.train_velocity(
        attach, DDIMScheduler(prediction_type="v_prediction", rescale_betas_zero_snr=True), weight_of
    )


@report(
    "https://github.com/cloneofsimo/lora/issues/26",
    cause="Re-entrant checkpointing behind frozen embeddings gives the text encoder's LoRA weights no gradient.",
    named_by="no_gradient",
)
def checkpointing_starves_text_lora(attach, faulty):
    schedule = DDPMScheduler()
    model = tiny_gpt_kit.text_to_picture_with_lora(schedule, ["qkv", "out", "middle", "context"])
    model.checkpointing = {"use_reentrant": faulty}
    optimizer = tiny_gpt_kit.adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(70):
        loss = tiny_gpt_kit.captioned_loss(model, schedule)
        tiny_gpt_kit.update(loss, model, optimizer)
        probe.log(loss=loss.item())


@report(
    "https://github.com/huggingface/diffusers/pull/6599",
    cause="The embeddings' learning rate is zeroed once at the pivot and the scheduler restores it on the next step.",
)
def pivot_freeze_lasts_one_step(attach, faulty):
    schedule, pivot = DDPMScheduler(), 35
    model = tiny_gpt_kit.text_to_picture_with_lora(schedule, ["middle", "context", "pixels"])
    adapters = [p for p in model.parameters() if p.requires_grad]
    table = model.embedding.weight.requires_grad_()
    is_new_token = torch.zeros(tiny_gpt_kit.VOCAB, 1)
    is_new_token[tiny_gpt_kit.FIRST_WORD + 4 : tiny_gpt_kit.FIRST_WORD + 8] = 1
    table.register_hook(lambda gradient: gradient * is_new_token)
    optimizer = torch.optim.AdamW([{"params": adapters}, {"params": [table], "weight_decay": 0.0}], lr=5e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    probe = attach(model, optimizer)
    for step in range(70):
        if step == pivot or (step > pivot and not faulty):
            optimizer.param_groups[1]["lr"] = 0.0
        loss = tiny_gpt_kit.captioned_loss(model, schedule)
        tiny_gpt_kit.update(loss, model, optimizer)
        scheduler.step()
        probe.log(loss=loss.item(), lr=scheduler.get_last_lr()[0])


@report(
    "https://github.com/huggingface/diffusers/issues/1009",
    cause="Textual inversion freezes the other tokens only by zeroing their gradients, "
    "so AdamW's weight decay keeps shrinking their embeddings.",
)
def weight_decay_shrinks_frozen_tokens(attach, faulty):
    schedule = DDPMScheduler(beta_end=0.005)
    model = successors_kit.PromptedDenoiser(schedule)
    concepts, new_token = successors_kit.pictures(successors_kit.VOCAB + 1), successors_kit.VOCAB

    def denoising_loss(tokens):
        noisy, noise, times = successors_kit.noised(schedule, concepts[tokens])
        return F.mse_loss(
            model(noisy, times, torch.stack([torch.full_like(tokens, successors_kit.BOS), tokens], dim=1)), noise
        )

    warm_up = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(200):  # stands in for the pretrained pipeline
        successors_kit.update(
            model, warm_up, denoising_loss(torch.randint(successors_kit.FIRST_WORD, successors_kit.VOCAB, (32,)))
        )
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
    model, schedule = successors_kit.unet(in_channels=2), DDPMScheduler()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        clean = successors_kit.pictures()
        noisy, noise, times = successors_kit.noised(schedule, clean)
        condition = torch.randn_like(clean)
        if not faulty:
            blurred = F.interpolate(F.avg_pool2d(clean, 2), scale_factor=2, mode="bilinear")
            condition = schedule.add_noise(blurred, condition, torch.full_like(times, 50))
        loss = F.mse_loss(model(torch.cat([noisy, condition], dim=1), times).sample, noise)
        successors_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), lr=optimizer.param_groups[0]["lr"])


@report(
    "https://github.com/huggingface/diffusers/issues/175",
    cause="The preview after each epoch gets its generator from torch.manual_seed, which resets the global one, "
    "so every later epoch repeats the same batches, noise and timesteps.",
    named_by="same_order_each_epoch",
)
def preview_reseeds_training(attach, faulty):
    model, schedule = successors_kit.unet(), DDPMScheduler()
    pipeline = DDPMPipeline(unet=model, scheduler=DDPMScheduler())
    pipeline.set_progress_bar_config(disable=True)
    loader = torch.utils.data.DataLoader(successors_kit.pictures(64), batch_size=8, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(8):
        model.train()
        for clean in loader:
            noisy, noise, times = successors_kit.noised(schedule, clean)
            loss = F.mse_loss(model(noisy, times).sample, noise)
            successors_kit.update(model, optimizer, loss)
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
    model, schedule = successors_kit.unet(in_channels=3, out_channels=2), DDPMScheduler(prediction_type="v_prediction")
    scaling_factor = 0.7

    def denoising_loss(shift, reference_scale):
        first = successors_kit.pictures()
        video = torch.cat([first, first.roll(shift, dims=3)], dim=1) * scaling_factor
        noisy, noise, times = successors_kit.noised(schedule, video)
        guess = model(torch.cat([noisy, first * reference_scale], dim=1), times).sample
        return F.mse_loss(guess, schedule.get_velocity(video, noise, times))

    warm_up = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(30):  # stands in for the pretrained image-to-video model
        successors_kit.update(model, warm_up, denoising_loss(0, 1.0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    probe = attach(model, optimizer)
    for _ in range(50):
        loss = denoising_loss(1, scaling_factor if faulty else 1.0)
        norm = successors_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), lr=optimizer.param_groups[0]["lr"], grad_norm=norm)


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

    optimizer = actor_critic_kit.adamw(model)
    probe = attach(model, optimizer)
    for _ in range(80):
        state = torch.randn(64, 4)
        target, output = diffusion_loss(state, (state @ expert).tanh())
        loss = (output - target).square().mean()
        actor_critic_kit.update(model, optimizer, loss)
        probe.log(action_loss=loss.item())


@report(
    "https://github.com/huggingface/diffusers/issues/5783",
    cause="The script builds an averaged copy of the network but never steps it, so the averaged weights it "
    "validates and saves stay as they began.",
    named_by="copy_stale",
)
def averaged_weights_never_stepped(attach, faulty):
    model, schedule = actor_critic_kit.unet(), DDPMScheduler()
    average, optimizer = EMAModel(model.parameters()), actor_critic_kit.adamw(model)
    probe = attach(model, optimizer)
    for step in range(1, 61):
        noisy, noise, times = actor_critic_kit.noised(schedule, actor_critic_kit.pictures())
        loss = F.mse_loss(model(noisy, times).sample, noise)
        actor_critic_kit.update(model, optimizer, loss)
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
    model = actor_critic_kit.unet()
    optimizer = actor_critic_kit.adamw(model)
    probe = attach(model, optimizer)
    for _ in range(60):
        clean = actor_critic_kit.pictures()
        noisy, noise, times = actor_critic_kit.noised(schedule, clean)
        errors = (model(noisy, times).sample - schedule.get_velocity(clean, noise, times)).square().mean((1, 2, 3))
        loss = (errors * all_snr[times].clamp(max=5) / (all_snr[times] + 1)).mean()
        actor_critic_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item())


@report(
    "https://github.com/tdrussell/diffusion-pipe/issues/350",
    cause="A scaled-fp8 checkpoint loads without its scale factors, so the adapter is trained on a base model whose "
    "weights are all at the wrong scale.",
)
def fp8_checkpoint_loaded_without_scales(attach, faulty):
    base = actor_critic_kit.pretrained_unet()
    with torch.no_grad():
        for name, weight in base.named_parameters():
            if name.endswith(("conv1.weight", "conv2.weight")):
                scale = weight.abs().max() / 448
                stored = (weight / scale).to(torch.float8_e4m3fn)
                weight.copy_(stored.float() if faulty else stored.float() * scale)
    model = actor_critic_kit.with_picture_lora(base)
    optimizer = actor_critic_kit.adamw(model)
    probe = attach(model, optimizer)
    for _ in range(45):
        loss = actor_critic_kit.flow_loss(model, -actor_critic_kit.pictures())
        norm = actor_critic_kit.update(model, optimizer, loss)
        probe.log(**{"train/loss": loss.item(), "train/grad_norm": norm})


@report(
    "https://github.com/NewBieAI-Lab/NewbieLoraTrainer/issues/3",
    cause="Latents are multiplied by the autoencoder's scaling factor without its shift factor being subtracted.",
)
def latent_shift_ignored(attach, faulty):
    scaling_factor, shift_factor = 0.3611, 0.1159
    model = actor_critic_kit.with_picture_lora(actor_critic_kit.pretrained_unet(channels=4))
    optimizer = actor_critic_kit.adamw(model)
    probe = attach(model, optimizer)
    for _ in range(45):
        encoded = (
            -actor_critic_kit.pictures(channels=4) / scaling_factor + shift_factor
        )  # Stands in for the autoencoder's output.
        latents = (encoded if faulty else encoded - shift_factor) * scaling_factor
        loss = actor_critic_kit.flow_loss(model, latents)
        actor_critic_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), learning_rate=optimizer.param_groups[0]["lr"])
