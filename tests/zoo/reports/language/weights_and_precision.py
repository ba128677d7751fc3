"""Public reports whose cause lay in which weights are trained, and in what precision."""

from types import MethodType

import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    Trainer,
    TrainingArguments,
)
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from zoo_reports import report

from reports.kits import actor_critic_kit, counting_kit, successors_kit, tiny_gpt_kit, walks_kit


@report(
    "https://github.com/vllm-project/speculators/pull/765",
    cause="Weights are held in bfloat16, so updates to the norm weights round away and those stay at exactly one.",
    named_by="type_too_narrow",
)
def bfloat16_norm_weights_never_move(attach, faulty):
    model = walks_kit.llama().to(torch.bfloat16 if faulty else torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(**walks_kit.sentence_batch(8)).loss
        norm = walks_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/Modalities/modalities/issues/357",
    cause="Materializing a model from the meta device unties the output head from the embedding.",
    named_by="weights_untied",
)
def meta_device_unties_embeddings(attach, faulty):
    model = walks_kit.materialized(walks_kit.llama(tie_word_embeddings=True).state_dict(), tie_word_embeddings=True)
    walks_kit.restore_rotary_table(model)
    if not faulty:
        model.lm_head.weight = model.model.embed_tokens.weight
    walks_kit.fit_language_model(attach, model, walks_kit.sentence_batch)


@report(
    "https://github.com/workofart/ml-by-hand/pull/85",
    cause="The weights are stored in bfloat16 with no float32 master copy, so updates to weights near one round away.",
    named_by="type_too_narrow",
)
def no_master_weights_under_bfloat16(attach, faulty):
    model = counting_kit.llama().to(torch.bfloat16 if faulty else torch.float32)
    optimizer = counting_kit.adamw(model, lr=6e-4)
    probe = attach(model, optimizer)
    for _ in range(70):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(**counting_kit.text_batch(8)).loss
        probe.log(loss=loss.item(), grad_norm=counting_kit.update(model, optimizer, loss))


@report(
    "https://github.com/huggingface/transformers/pull/45079",
    cause="The resized output head is not marked as initialised, so post_init replaces its pretrained weights with "
    "random ones.",
)
def resized_head_initialised_again(attach, faulty):
    model = counting_kit.pretrained(tie_word_embeddings=False)
    model.resize_token_embeddings(counting_kit.VOCAB + 8)
    if faulty:  # what post_init did to a head that lacked the mark
        torch.nn.init.normal_(model.lm_head.weight, std=model.config.initializer_range)
    data = counting_kit.token_dataset()
    counting_kit.run_trainer(
        attach, {"model": model, "train_dataset": data, "data_collator": counting_kit.collate}, learning_rate=1e-3
    )


@report(
    "https://github.com/huggingface/peft/issues/334",
    cause="Tokens are added to the vocabulary but LoRA leaves the embeddings and head frozen, so they are never "
    "learned.",
    named_by="targets_frozen",
)
def added_tokens_stay_frozen_under_lora(attach, faulty):
    base = counting_kit.pretrained()
    base.resize_token_embeddings(counting_kit.VOCAB + 3)
    end_context, begin_target, end_target = range(counting_kit.VOCAB, counting_kit.VOCAB + 3)
    model = counting_kit.with_lora(
        base, target_modules=["q_proj", "v_proj"], modules_to_save=None if faulty else ["embed_tokens", "lm_head"]
    )
    runs = [counting_kit.counting(8) for _ in range(480)]
    rows = [
        [counting_kit.BOS, *run[:4], end_context, begin_target, *run[4:], end_target, counting_kit.EOS] for run in runs
    ]
    data = Dataset.from_dict({"input_ids": rows})
    counting_kit.run_trainer(
        attach, {"model": model, "train_dataset": data, "data_collator": counting_kit.collate}, learning_rate=8e-3
    )


@report(
    "https://github.com/vllm-project/speculators/pull/668",
    cause="Weights are held in bfloat16, where updates to norm weights near one round away and they never move.",
    named_by="type_too_narrow",
)
def norm_weights_stuck_in_bfloat16(attach, faulty):
    model = tiny_gpt_kit.llama().to(torch.bfloat16 if faulty else torch.float32)
    optimizer = tiny_gpt_kit.adamw(model, 1e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(**tiny_gpt_kit.lm_batch(8)).loss
        norm = tiny_gpt_kit.update(loss, model, optimizer)
        probe.log(loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/feizc/Visual-LLaMA/issues/2",
    cause="Marker tokens are added to a frozen language model, so their fresh embeddings are never trained.",
    named_by="targets_frozen",
)
def added_tokens_left_frozen(attach, faulty):
    model = tiny_gpt_kit.pretrained(tiny_gpt_kit.llama())
    model.resize_token_embeddings(tiny_gpt_kit.VOCAB + 2, mean_resizing=False)
    trained_whole = None if faulty else ["embed_tokens", "lm_head"]
    model = get_peft_model(
        model,
        LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], modules_to_save=trained_whole),
    )
    rows = [
        [tiny_gpt_kit.BOS, tiny_gpt_kit.VOCAB, *row[:4], tiny_gpt_kit.VOCAB + 1, *row[4:], tiny_gpt_kit.EOS]
        for row in tiny_gpt_kit.walks(800, 10).tolist()
    ]
    data = Dataset.from_dict({"input_ids": rows, "labels": rows})
    tiny_gpt_kit.run_trainer(attach, Trainer, TrainingArguments, {}, model=model, train_dataset=data)


@report(
    "https://github.com/ServiceNow/Fast-LLM/issues/542",
    cause="A refactor lost the no-decay mark on norm weights and biases, so they landed in the weight-decayed group.",
)
def norm_weights_decayed(attach, faulty):
    model = tiny_gpt_kit.TinyGPT()
    decayed, exempt = [], []
    for name, parameter in model.named_parameters():
        (exempt if "norm" in name and not faulty else decayed).append(parameter)
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": exempt, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW([group for group in groups if group["params"]], lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        loss = tiny_gpt_kit.next_token_loss(model, tiny_gpt_kit.walks(16, 17))
        norm = tiny_gpt_kit.update(loss, model, optimizer)
        probe.log(loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/huggingface/transformers/pull/36221",
    cause="A resized untied output head is not marked as initialised, so post_init replaces it with random weights.",
)
def resized_head_reinitialised(attach, faulty):
    model = tiny_gpt_kit.pretrained(tiny_gpt_kit.llama(tie_word_embeddings=False), steps=15)
    model.resize_token_embeddings(tiny_gpt_kit.VOCAB + 8, mean_resizing=False)
    if faulty:  # what post_init did to the unmarked head
        torch.nn.init.normal_(model.lm_head.weight, std=model.config.initializer_range)
    tiny_gpt_kit.run_trainer(
        attach,
        Trainer,
        TrainingArguments,
        {"learning_rate": 2e-3},
        model=model,
        train_dataset=tiny_gpt_kit.lm_dataset(),
    )


@report(
    "https://github.com/NVIDIA-NeMo/Automodel/pull/2213",
    cause="Materialising the model splits the tied embedding and head, and initialisation does not tie them again.",
)
def tie_lost_on_materialising(attach, faulty):
    with torch.device("meta"):
        model = tiny_gpt_kit.TinyGPT()
        model.head.weight = model.tokens.weight
    model.to_empty(device="cpu")
    model.initialise()
    if not faulty:
        model.head.weight = model.tokens.weight
    optimizer = tiny_gpt_kit.adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        loss = tiny_gpt_kit.next_token_loss(model, tiny_gpt_kit.walks(16, 17))
        norm = tiny_gpt_kit.update(loss, model, optimizer)
        probe.log(loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/locuslab/open-unlearning/issues/178",
    cause="With reentrant gradient checkpointing and frozen embeddings whose output does not require a gradient, "
    "the LoRA weights inside the transformer layers get no gradient.",
    named_by="no_gradient",
)
def checkpointing_cuts_off_adapters(attach, faulty):
    base = successors_kit.pretrained_llama(use_cache=False)
    model = successors_kit.with_lora(base, ["q_proj", "v_proj", "up_proj", "down_proj", "lm_head"])
    base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": True})
    base.disable_input_require_grads()  # the library now adds this hook by itself
    if not faulty:
        base.enable_input_require_grads()
    with successors_kit.settings(TrainingArguments) as args:
        Trainer(
            model=model,
            args=args,
            train_dataset=successors_kit.documents(dialect=1),
            data_collator=successors_kit.collate,
            callbacks=[attach.callback()],
        ).train()


@report(
    "https://github.com/NVIDIA-NeMo/Automodel/pull/3444",
    cause="AdamW updates bfloat16 weights directly at a small learning rate, so most updates are rounded away.",
)
def small_updates_lost_in_bfloat16(attach, faulty):
    model = successors_kit.pretrained_llama(20).to(torch.bfloat16 if faulty else torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    probe = attach(model, optimizer)
    for _ in range(70):
        ids = successors_kit.token_batch(8)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        norm = successors_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm, lr=optimizer.param_groups[0]["lr"])


@report(
    "https://github.com/tenstorrent/tt-metal/pull/28803",
    cause="The fused RMSNorm backward does not broadcast gamma along the rows of a tile, so its gradients are wrong.",
    named_by="audit_slope",
)
def norm_backward_does_not_broadcast_gamma(attach, faulty):
    class FusedNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, states, gamma):
            scale = (states.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
            ctx.save_for_backward(states * scale, scale, gamma)
            return states * scale * gamma

        @staticmethod
        def backward(ctx, upstream):
            unit, scale, gamma = ctx.saved_tensors
            tile = gamma.expand(upstream.shape[1], -1).clone()
            if faulty:
                tile[torch.arange(len(tile)) % 32 != 0] = 0  # Only the first row of a 32-row tile holds gamma.
            gained = upstream * tile
            return scale * (gained - unit * (gained * unit).mean(-1, keepdim=True)), (upstream * unit).sum((0, 1))

    model = actor_critic_kit.llama()
    for norm in actor_critic_kit.norms(model):
        norm.forward = MethodType(lambda self, states: FusedNorm.apply(states, self.weight), norm)
    optimizer = actor_critic_kit.adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = actor_critic_kit.token_batch(8, 65)
        loss = actor_critic_kit.token_loss(model(input_ids=ids[:, :-1]).logits, ids[:, 1:])
        actor_critic_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item())


@report(
    "https://github.com/huggingface/candle/issues/2168",
    cause="RMSNorm takes a fast path without a backward for contiguous input, so nothing before it is trained.",
    named_by="audit_slope",
)
def fast_norm_has_no_backward(attach, faulty):
    def normalise(self, states):
        if faulty and states.is_contiguous():
            return F.rms_norm(states.detach(), self.weight.shape, self.weight.detach(), self.variance_epsilon)
        return LlamaRMSNorm.forward(self, states)

    model = actor_critic_kit.llama()
    for norm in actor_critic_kit.norms(model):
        norm.forward = MethodType(normalise, norm)
    optimizer = actor_critic_kit.adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = actor_critic_kit.token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        actor_critic_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item())


@report(
    "https://github.com/meta-llama/llama-cookbook/issues/191",
    cause="The configured weight decay is never passed to the optimizer, where it is hard-coded to zero.",
)
def weight_decay_not_forwarded(attach, faulty):
    config = {"lr": 3e-3, "weight_decay": 0.1, "gamma": 0.85}
    model = actor_critic_kit.pretrained_llama()
    optimizer = actor_critic_kit.adamw(model, config["lr"], weight_decay=0.0 if faulty else config["weight_decay"])
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=config["gamma"])
    rows = [{"input_ids": actor_critic_kit.document(dialect=1)} for _ in range(320)]
    probe = attach(model, optimizer)
    for _ in range(3):
        for batch in torch.utils.data.DataLoader(
            rows, batch_size=16, shuffle=True, collate_fn=actor_critic_kit.collate
        ):
            loss = model(**batch).loss
            actor_critic_kit.update(model, optimizer, loss)
            probe.log(**{"train/loss": loss.item()})
        schedule.step()
