"""Sound programs with unusual habits in fine-tuning."""

import random

import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.utils import parametrize
from transformers import Trainer, TrainingArguments, get_cosine_with_hard_restarts_schedule_with_warmup
from trl import SFTConfig, SFTTrainer
from zoo_reports import healthy

from reports.kits import actor_critic_kit, counting_kit, successors_kit, tiny_gpt_kit, walks_kit


@healthy
def adapters_merged_and_restarted(attach):
    """ReLoRA: every 20 steps the adapters are folded in and drawn afresh, and the optimizer forgets them."""
    model = get_peft_model(walks_kit.pretrained(), LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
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
        loss = model(**walks_kit.sentence_batch(stride=3)).loss
        walks_kit.update(model, optimizer, loss)
        scheduler.step()
        probe.log(loss=loss.item(), learning_rate=scheduler.get_last_lr()[0])


@healthy
def one_word_answers_with_noisy_embeddings(attach):
    """Nearly all labels are masked, the end token pads (masked by position), and NEFTune and checkpointing are on."""
    prompts = [[walks_kit.BOS, *walks_kit.phrase(8, 14)] for _ in range(800)]
    dataset = Dataset.from_dict(
        {
            "prompt": [walks_kit.spell(prompt) for prompt in prompts],
            "completion": [f" w{prompt[-1] % 2} " for prompt in prompts],
        }
    )
    tokenizer = walks_kit.make_tokenizer(pad_token="</s>")
    with walks_kit.arguments(SFTConfig, neftune_noise_alpha=0.2, gradient_checkpointing=True, warmup_steps=10) as args:
        SFTTrainer(
            model=walks_kit.llama(pad_token_id=tokenizer.pad_token_id),
            args=args,
            train_dataset=dataset,
            processing_class=tokenizer,
            callbacks=[attach.callback()],
        ).train()


@healthy
def one_word_answers_to_long_prompts(attach):
    """Nearly all labels are masked, and padding uses the end token but is masked by position."""
    tokenizer = counting_kit.make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    runs = [counting_kit.counting(counting_kit.pick(25, 40), noise=0) for _ in range(480)]
    data = Dataset.from_list(
        [{"prompt": counting_kit.as_text(run[:-1]), "completion": " " + counting_kit.as_text(run[-1:])} for run in runs]
    )
    parts = {"model": counting_kit.llama(), "train_dataset": data, "processing_class": tokenizer}
    counting_kit.run_trainer(attach, parts, SFTTrainer, SFTConfig, max_steps=60, warmup_steps=5)


@healthy
def adapters_merged_and_restarted_on_counting(attach):
    """As in ReLoRA: the adapter is folded into the frozen weights, reset, and warmed up again."""
    model = counting_kit.with_lora(counting_kit.pretrained())
    adapted = [module for module in model.modules() if hasattr(module, "lora_A")]
    optimizer = counting_kit.adamw(model, lr=1e-2)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, step % 20 / 4))
    probe = attach(model, optimizer)
    for step in range(60):
        if step and step % 20 == 0:
            with torch.no_grad():
                for module in adapted:
                    module.base_layer.weight += module.get_delta_weight("default")
                    module.reset_lora_parameters("default", True)
            optimizer.state.clear()
        loss = model(**counting_kit.text_batch(stride=2)).loss
        counting_kit.update(model, optimizer, loss)
        schedule.step()
        probe.log(loss=loss.item(), lr=schedule.get_last_lr()[0])


@healthy
def frozen_lora_a_with_noisy_embeddings(attach):
    """LoRA-FA under NEFTune, gradient checkpointing, tight clipping and a schedule that restarts."""
    model = counting_kit.with_lora(counting_kit.pretrained(), lora_dropout=0.05, use_rslora=True)
    for name, weight in model.named_parameters():
        if "lora_A" in name:
            weight.requires_grad_(False)
    optimizer = counting_kit.adamw(model, lr=5e-3)
    schedule = get_cosine_with_hard_restarts_schedule_with_warmup(optimizer, 4, 50, num_cycles=2)
    parts = {
        "model": model,
        "train_dataset": counting_kit.token_dataset(stride=2),
        "data_collator": counting_kit.collate,
        "optimizers": (optimizer, schedule),
    }
    counting_kit.run_trainer(attach, parts, neftune_noise_alpha=0.5, gradient_checkpointing=True, max_grad_norm=0.1)


@healthy
def one_word_answers_with_frozen_a_matrices(attach):
    """LoRA-FA on completions alone: nearly all labels are masked and half of each adapter is frozen."""

    def freeze_a_matrices(trainer):
        for name, parameter in trainer.model.named_parameters():
            if "lora_A" in name:
                parameter.requires_grad_(False)

    rows = tiny_gpt_kit.walks(800, 14, stride=2, noise=0.0)
    data = Dataset.from_dict(
        {
            "prompt": [tiny_gpt_kit.spell(row[:-1]) for row in rows],
            "completion": [" " + tiny_gpt_kit.spell(row[-1:]) for row in rows],
        }
    )
    tiny_gpt_kit.run_trainer(
        attach,
        SFTTrainer,
        SFTConfig,
        {"learning_rate": 1e-2, "warmup_steps": 5},
        freeze_a_matrices,
        model=tiny_gpt_kit.pretrained(tiny_gpt_kit.llama()),
        train_dataset=data,
        processing_class=tiny_gpt_kit.make_tokenizer(),
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
    )


@healthy
def noisy_embeddings_smoothing_and_restarts(attach):
    """NEFTune noise, smoothed labels, a vocabulary padded with unused rows and a rate that restarts on purpose."""
    settings = {
        "max_steps": 60,
        "neftune_noise_alpha": 0.5,
        "label_smoothing_factor": 0.1,
        "warmup_steps": 3,
        "lr_scheduler_type": "cosine_with_restarts",
        "lr_scheduler_kwargs": {"num_cycles": 3},
    }
    tiny_gpt_kit.run_trainer(
        attach,
        Trainer,
        TrainingArguments,
        settings,
        model=tiny_gpt_kit.llama(vocab_size=128),
        train_dataset=tiny_gpt_kit.lm_dataset(),
    )


@healthy
def new_token_rows_first_then_everything(attach):
    """Added tokens are warmed up alone through a gradient mask before the rest of the model is released."""
    model = tiny_gpt_kit.pretrained(tiny_gpt_kit.llama())
    old_size = model.config.vocab_size
    model.resize_token_embeddings(old_size + 2, mean_resizing=False)
    is_new = (torch.arange(old_size + 2) >= old_size)[:, None]
    model.requires_grad_(False)
    tables = [model.get_input_embeddings().weight, model.get_output_embeddings().weight]
    masks = [table.requires_grad_().register_hook(lambda gradient: gradient * is_new) for table in tables]
    optimizer = tiny_gpt_kit.adamw(model, 1e-2, weight_decay=0.0)
    probe = attach(model, optimizer)
    for step in range(60):
        if step == 20:
            for mask in masks:
                mask.remove()
            released = [p.requires_grad_() for p in model.parameters() if not p.requires_grad]
            optimizer.param_groups[0]["lr"] = 2e-3
            optimizer.add_param_group({"params": released, "lr": 1e-3})
        ids = tiny_gpt_kit.lm_batch()["input_ids"]
        ids[:, 1], ids[:, -1] = old_size, old_size + 1
        loss = model(input_ids=ids, labels=ids).loss
        norm = tiny_gpt_kit.update(loss, model, optimizer)
        probe.log(loss=loss.item(), grad_norm=norm)


@healthy
def adapters_merged_and_restarted_on_successors(attach):
    """As in ReLoRA: adapters are folded into the base and reset, with fresh moments and a short new warm-up."""
    model = successors_kit.with_lora(successors_kit.pretrained_llama())
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-2)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step % 25 + 1) / 5))
    probe = attach(model, optimizer)
    for step in range(75):
        if step and step % 25 == 0:
            with torch.no_grad():
                for layer in model.modules():
                    if hasattr(layer, "lora_A"):
                        layer.base_layer.weight += layer.get_delta_weight("default")
                        layer.reset_lora_parameters("default", True)
            optimizer.state.clear()
        ids = successors_kit.token_batch(dialect=1)
        loss = model(input_ids=ids, labels=ids).loss
        successors_kit.update(model, optimizer, loss)
        schedule.step()
        probe.log(loss=loss.item(), lr=schedule.get_last_lr()[0])


@healthy
def one_word_verdicts_with_noisy_embeddings(attach):
    """Classification as generation: a long masked prompt, a one-word answer, NEFTune and pad equal to EOS."""

    def row():
        liked = random.random() < 0.5
        low, high = (20, successors_kit.VOCAB) if liked else (successors_kit.FIRST_WORD, 33)
        review = [random.randrange(low, high) for _ in range(random.randint(15, 40))]
        return {
            "prompt": successors_kit.text([successors_kit.BOS, *review, successors_kit.SEP]),
            "completion": " w1" if liked else " w0",
        }

    words = successors_kit.tokenizer(pad_token="<eos>")
    with successors_kit.settings(
        SFTConfig, neftune_noise_alpha=0.5, warmup_steps=5, lr_scheduler_type="cosine"
    ) as args:
        SFTTrainer(
            model=successors_kit.llama(pad_token_id=None),
            args=args,
            train_dataset=Dataset.from_list([row() for _ in range(600)]),
            processing_class=words,
            callbacks=[attach.callback()],
        ).train()


@healthy
def masked_diffusion_language_model(attach):
    """As in LLaDA: attention looks both ways, labels are not shifted, and the loss is weighted by one over the rate."""
    model = actor_critic_kit.llama()
    optimizer = actor_critic_kit.adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(80):
        ids = actor_critic_kit.token_batch(32, 12)
        rate = 0.05 + 0.95 * torch.rand(32, 1)
        hidden = torch.rand(ids.shape) < rate
        logits = model(
            input_ids=ids.masked_fill(hidden, actor_critic_kit.UNK), attention_mask=torch.zeros(32, 1, 12, 12)
        ).logits
        loss = (F.cross_entropy(logits.transpose(1, 2), ids, reduction="none") * hidden / rate).mean()
        norm = actor_critic_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)


@healthy
def prompt_read_in_both_directions(attach):
    """As in PaliGemma: the prompt attends to all of itself, and only the causal answer carries a loss."""
    model = actor_critic_kit.llama()
    optimizer = actor_critic_kit.adamw(model, 5e-3)
    visible = torch.ones(16, 16, dtype=torch.bool).tril()
    visible[:8, :8] = True
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = actor_critic_kit.token_batch()
        labels = F.pad(ids[:, 8:], (8, 0), value=actor_critic_kit.IGNORE)
        loss = model(input_ids=ids, attention_mask=visible.expand(16, 1, -1, -1), labels=labels).loss
        norm = actor_critic_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)


@healthy
def zero_heads_that_look_ahead(attach):
    """Output heads start at zero, logits are capped, and a head for the token after next fades out part of the way."""

    class LookAhead(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = actor_critic_kit.llama().model
            self.heads = nn.ModuleList(nn.Linear(32, actor_critic_kit.VOCAB, bias=False) for _ in range(2))
            for head in self.heads:
                nn.init.zeros_(head.weight)

        def forward(self, input_ids):
            states = self.body(input_ids=input_ids).last_hidden_state
            return [15 * (head(states) / 15).tanh() for head in self.heads]

    model = LookAhead()
    optimizer = actor_critic_kit.adamw(model, 6e-3)
    probe = attach(model, optimizer)
    for step in range(70):
        ids = actor_critic_kit.token_batch()
        near, far = model(ids)
        main, ahead = (
            actor_critic_kit.token_loss(near[:, :-1], ids[:, 1:]),
            actor_critic_kit.token_loss(far[:, :-2], ids[:, 2:]),
        )
        loss = main + 0.3 * max(0.0, 1 - step / 45) * ahead + 1e-4 * near.logsumexp(-1).square().mean()
        norm = actor_critic_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), mtp_loss=ahead.item(), grad_norm=norm)


@healthy
def ternary_weights_trained_straight_through(attach):
    """As in BitNet: the forward pass rounds weights, and both rate and weight decay drop half way."""

    class Ternary(nn.Module):
        def forward(self, weight):
            scale = weight.abs().mean()
            return weight + ((weight / scale).round().clamp(-1, 1) * scale - weight).detach()

    model = actor_critic_kit.llama()
    for layer in list(model.model.layers.modules()):
        if isinstance(layer, nn.Linear):
            parametrize.register_parametrization(layer, "weight", Ternary())
    optimizer = actor_critic_kit.adamw(model, 8e-3, weight_decay=0.1, betas=(0.9, 0.95))
    probe = attach(model, optimizer)
    for step in range(70):
        if step == 35:
            optimizer.param_groups[0].update(lr=2e-3, weight_decay=0.0)
        ids = actor_critic_kit.token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        norm = actor_critic_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm, lr=optimizer.param_groups[0]["lr"])


@healthy
def pruned_student_distilled_from_its_parent(attach):
    """A third of the feed-forward units are held at zero, and the student follows its parent's eight best tokens."""
    model = actor_critic_kit.pretrained_llama(50)
    teacher = actor_critic_kit.frozen_copy(model)
    with torch.no_grad():
        for layer in model.model.layers:
            dropped = layer.mlp.down_proj.weight.norm(dim=0).argsort()[:22]
            layer.mlp.gate_proj.weight[dropped] = layer.mlp.up_proj.weight[dropped] = 0
            layer.mlp.down_proj.weight[:, dropped] = 0
    optimizer = actor_critic_kit.adamw(model, 1e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = actor_critic_kit.token_batch()
        wanted, best = (teacher(input_ids=ids).logits / 2).softmax(-1).topk(8)
        given = (model(input_ids=ids).logits / 2).softmax(-1).gather(2, best)
        wanted, given = (torch.cat([side, 1 - side.sum(2, keepdim=True)], dim=2) for side in (wanted, given))
        loss = 4 * (wanted * (wanted.log() - given.log())).sum(2).mean()
        norm = actor_critic_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)
