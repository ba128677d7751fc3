"""Reported faults in supervised fine-tuning, pretraining and distillation."""

import random
from types import MethodType

import torch
import torch.nn.functional as F
from datasets import Dataset
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    BartConfig,
    BartForConditionalGeneration,
    Trainer,
    TrainingArguments,
)
from transformers.masking_utils import eager_mask, sdpa_mask
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb, eager_attention_forward
from trl import SFTConfig, SFTTrainer
from zoo_reports import report

from reports.language_5.parts import (
    BOS,
    EOS,
    IGNORE,
    SEP,
    SPECIAL_IDS,
    UNK,
    VOCAB,
    adamw,
    collate,
    document,
    documents,
    llama,
    masked_mean,
    padded,
    pretrained_llama,
    roll_out,
    sentence,
    settings,
    text,
    token_batch,
    token_loss,
    tokenizer,
    update,
    with_lora,
)


@report(
    "https://github.com/ayaka14732/bart-base-jax/pull/6",
    cause="The decoder input and the labels are aligned wrongly, so the model only learns to copy its input.",
    named_by="label_shift",
)
def decoder_input_equals_labels(attach, faulty):
    model = BartForConditionalGeneration(
        BartConfig(
            vocab_size=VOCAB,
            d_model=32,
            encoder_layers=1,
            decoder_layers=1,
            encoder_attention_heads=2,
            decoder_attention_heads=2,
            encoder_ffn_dim=64,
            decoder_ffn_dim=64,
            max_position_embeddings=32,
            **SPECIAL_IDS,
        )
    )
    optimizer = adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(80):
        labels = token_batch()
        source = labels.masked_fill(torch.rand(labels.shape) < 0.3, UNK)
        destination = labels if faulty else F.pad(labels[:, :-1], (1, 0), value=EOS)
        loss = token_loss(model(input_ids=source, decoder_input_ids=destination).logits, labels)
        update(model, optimizer, loss)
        probe.log(train_loss=loss.item())


@report(
    "https://github.com/paiml/aprender/pull/2092",
    cause="The rotary embedding has no backward and returns a leaf, so the query adapters get no gradient.",
    named_by="audit_slope",
)
def rotary_embedding_returns_a_leaf(attach, faulty):
    def attend(self, hidden_states, position_embeddings, **_):
        query, key, value = (
            project(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = apply_rotary_pos_emb(query, key, *position_embeddings)
        if faulty:
            query, key = query.detach(), key.detach()
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), None

    base = pretrained_llama()
    for layer in base.model.layers:
        layer.self_attn.forward = MethodType(attend, layer.self_attn)
    model = with_lora(base, ["q_proj", "v_proj"])
    optimizer = adamw(model, 1e-2)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = token_batch(dialect=1)
        loss = model(input_ids=ids, labels=ids).loss
        update(model, optimizer, loss)
        probe.log(loss=loss.item())


def norms(model):
    return [module for module in model.modules() if isinstance(module, LlamaRMSNorm)]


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

    model = llama()
    for norm in norms(model):
        norm.forward = MethodType(lambda self, states: FusedNorm.apply(states, self.weight), norm)
    optimizer = adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = token_batch(8, 65)
        loss = token_loss(model(input_ids=ids[:, :-1]).logits, ids[:, 1:])
        update(model, optimizer, loss)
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

    model = llama()
    for norm in norms(model):
        norm.forward = MethodType(normalise, norm)
    optimizer = adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = token_batch()
        loss = model(input_ids=ids, labels=ids).loss
        update(model, optimizer, loss)
        probe.log(loss=loss.item())


@report(
    "https://github.com/huggingface/trl/pull/6025",
    cause="Examples are checked for answer tokens before the collator truncates them, so those with long prompts "
    "stay in the data with every label masked.",
    named_by="answers_masked",
)
def answers_lost_to_late_truncation(attach, faulty):
    limit, rows = 20, []
    for _ in range(1200):
        prompt = [BOS, *sentence(random.randint(20, 30) if random.random() < 0.7 else random.randint(3, 10))]
        answer = [*sentence(6, after=prompt[-1]), EOS]
        rows.append({"input_ids": [*prompt, SEP, *answer], "labels": [IGNORE] * (len(prompt) + 1) + answer})
    rows = [row for row in rows if set(row["labels"] if faulty else row["labels"][:limit]) != {IGNORE}]

    def truncating(batch):
        inputs = collate([{"input_ids": row["input_ids"][:limit]} for row in batch])
        return {**inputs, "labels": padded([row["labels"][:limit] for row in batch], IGNORE)}

    with settings(SFTConfig, per_device_train_batch_size=8, dataset_kwargs={"skip_prepare_dataset": True}) as args:
        SFTTrainer(
            model=llama(),
            args=args,
            train_dataset=Dataset.from_list(rows),
            data_collator=truncating,
            processing_class=tokenizer(),
            callbacks=[attach.callback()],
        ).train()


@report(
    "https://github.com/dvgodoy/FineTuningLLMs/issues/5",
    cause="The trainer joins prompt and completion without the chat template, so the training text has no role or "
    "end tokens and the model never learns to stop.",
    named_by="end_token_not_learnt",
)
def chat_template_not_applied(attach, faulty):
    words, rows = tokenizer(), []
    words.chat_template = (
        "{% for turn in messages %}{{ '<bos>' if turn.role == 'user' else '<sep>' }} {{ turn.content }} <eos> "
        "{% endfor %}"
    )
    for _ in range(400):
        question = sentence(random.randint(3, 7))
        prompt, completion = text(question), text(sentence(random.randint(3, 7), dialect=1, after=question[-1]))
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        written = f"{prompt} {completion}" if faulty else words.apply_chat_template(turns, tokenize=False)
        rows.append({"input_ids": words(written)["input_ids"]})
    with settings(SFTConfig, learning_rate=1e-2) as args:
        SFTTrainer(
            model=with_lora(pretrained_llama()),
            args=args,
            train_dataset=Dataset.from_list(rows),
            processing_class=words,
            callbacks=[attach.callback()],
        ).train()


@report(
    "https://github.com/GCYZSL/MoLA/issues/21",
    cause="The mask is built for SDPA, which leaves it out when a batch has no padding, but the attention is "
    "hand-written, so such batches are trained without a causal mask.",
    named_by="audit_isolation",
)
def causal_mask_dropped_for_unpadded_batches(attach, faulty):
    name = "handwritten_a" if faulty else "handwritten_b"
    AttentionInterface.register(name, eager_attention_forward)
    AttentionMaskInterface.register(name, sdpa_mask if faulty else eager_mask)
    base = pretrained_llama()
    base.set_attn_implementation(name)
    with settings(
        TrainingArguments, per_device_train_batch_size=1, gradient_accumulation_steps=3, learning_rate=1e-2
    ) as args:
        Trainer(
            model=with_lora(base),
            args=args,
            train_dataset=documents(200, shortest=16, longest=32, dialect=1),
            data_collator=collate,
            callbacks=[attach.callback()],
        ).train()


@report(
    "https://github.com/meta-llama/llama-cookbook/issues/191",
    cause="The configured weight decay is never passed to the optimizer, where it is hard-coded to zero.",
)
def weight_decay_not_forwarded(attach, faulty):
    config = {"lr": 3e-3, "weight_decay": 0.1, "gamma": 0.85}
    model = pretrained_llama()
    optimizer = adamw(model, config["lr"], weight_decay=0.0 if faulty else config["weight_decay"])
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=config["gamma"])
    rows = [{"input_ids": document(dialect=1)} for _ in range(320)]
    probe = attach(model, optimizer)
    for _ in range(3):
        for batch in torch.utils.data.DataLoader(rows, batch_size=16, shuffle=True, collate_fn=collate):
            loss = model(**batch).loss
            update(model, optimizer, loss)
            probe.log(**{"train/loss": loss.item()})
        schedule.step()


def divergence(student_logits, teacher_logits):
    """The Jensen-Shannon divergence at each position."""
    student, teacher = student_logits.log_softmax(-1), teacher_logits.log_softmax(-1)
    middle = ((student.exp() + teacher.exp()) / 2).log()
    return sum((side.exp() * (side - middle)).sum(-1) for side in (student, teacher)) / 2


@report(
    "https://github.com/modelscope/ms-swift/issues/6857",
    cause="The supervised term of the distillation loss is also added on on-policy batches, so the student is "
    "trained to repeat its own samples.",
)
def supervised_term_on_own_samples(attach, faulty):
    teacher, model = pretrained_llama(50).requires_grad_(False).eval(), llama(num_hidden_layers=1)
    optimizer = adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids, on_policy = token_batch(16, 10), random.random() < 0.5
        if on_policy:
            ids, _ = roll_out(model, ids[:, :4], 6)
        labels = ids.clone()
        labels[:, :4] = IGNORE
        output = model(input_ids=ids, labels=labels)
        loss = divergence(output.logits, teacher(input_ids=ids).logits)[:, 3:-1].mean()
        if faulty or not on_policy:
            loss = loss + 0.5 * output.loss
        norm = update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/modelscope/ms-swift/pull/8436",
    cause="Neither logits nor labels are shifted before masking, so distillation skips the first answer token and "
    "includes the prediction after the end token.",
)
def distillation_mask_not_shifted(attach, faulty):
    teacher, model = pretrained_llama(50).requires_grad_(False).eval(), llama(num_hidden_layers=1)
    optimizer = adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids, _ = roll_out(model, token_batch(16, 6), 5)
        labels = F.pad(ids[:, 6:], (6, 0), value=IGNORE)
        if not faulty:
            labels = labels.roll(-1, dims=1)
        losses = divergence(model(input_ids=ids).logits, teacher(input_ids=ids).logits)
        loss = masked_mean(losses, labels != IGNORE)
        norm = update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)
