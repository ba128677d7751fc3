"""Public reports whose cause lay in attention masks and positions."""

import copy
import functools
import math
import operator
from types import MethodType

import torch
import torch.nn.functional as F
from torch import nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    Gemma2Config,
    Gemma2ForCausalLM,
    LlamaForCausalLM,
    RoFormerConfig,
    RoFormerForCausalLM,
    Trainer,
    TrainingArguments,
)
from transformers.masking_utils import eager_mask, sdpa_mask
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb, eager_attention_forward
from zoo_reports import report

from reports.kits import actor_critic_kit, counting_kit, successors_kit, tiny_gpt_kit, walks_kit


@report(
    "https://github.com/huggingface/nanoVLM/pull/204",
    cause="Packed samples share one run of positions and one causal mask, so they attend to each other.",
    named_by="packed_documents_attend",
)
def packed_samples_see_each_other(attach, faulty):
    width = 40
    causal = torch.ones(width, width, dtype=torch.bool).tril()

    def packed_row():
        cells = [(token, place, sample) for sample in range(6) for place, token in enumerate(walks_kit.sentence())]
        return cells[:width]

    def next_batch():
        ids, places, samples = torch.tensor([packed_row() for _ in range(6)]).unbind(-1)
        batch = {"input_ids": ids, "labels": ids.masked_fill(places == 0, walks_kit.IGNORE)}
        if not faulty:
            same_sample = samples[:, :, None] == samples[:, None, :]
            batch.update(position_ids=places, attention_mask=(same_sample & causal)[:, None])
        return batch

    walks_kit.fit_language_model(attach, walks_kit.llama(), next_batch)


@report(
    "https://github.com/ByteDance-Seed/VeOmni/issues/414",
    cause="The rotary frequency buffer is all zeros once the model is materialized, so positions are not encoded.",
    named_by="uninitialised",
)
def rotary_frequencies_left_zero(attach, faulty):
    model = walks_kit.materialized(walks_kit.llama().state_dict())
    if not faulty:
        walks_kit.restore_rotary_table(model)
    walks_kit.fit_language_model(attach, model, walks_kit.sentence_batch)


@report(
    "https://github.com/huggingface/transformers/issues/48745",
    cause="The decoder is given a bidirectional mask, so every position can see the token it has to predict.",
    named_by="audit_isolation",
)
def decoder_attends_to_the_future(attach, faulty):
    def lose_causality(module, args, kwargs):
        return args, {**kwargs, "attention_mask": None}

    config = RoFormerConfig(
        **counting_kit.TOKEN_IDS, **counting_kit.SIZES, is_decoder=True, max_position_embeddings=32, use_cache=False
    )
    model = RoFormerForCausalLM(config)
    if faulty:
        model.roformer.encoder.register_forward_pre_hook(lose_causality, with_kwargs=True)
    counting_kit.train_lm(attach, model, lambda: counting_kit.text_batch(shortest=12, longest=12), steps=80, lr=5e-3)


@report(
    "https://github.com/MeetKai/functionary/issues/265",
    cause="Examples are packed into one row under a plain causal mask, so each attends to the examples before it.",
    named_by="packed_documents_attend",
)
def packed_examples_see_each_other(attach, faulty):
    def packed_batch():
        examples = [counting_kit.sentence(stride=counting_kit.pick(1, 2)) for _ in range(8)]
        ids = torch.tensor([functools.reduce(operator.iadd, examples, [])])
        batch = {"input_ids": ids, "labels": ids.masked_fill(ids == counting_kit.BOS, -100)}
        if faulty:
            return {**batch, "attention_mask": torch.ones_like(ids)}
        owner = (ids[0] == counting_kit.BOS).cumsum(0)
        return {**batch, "attention_mask": (owner[:, None] == owner[None]).tril()[None, None]}

    counting_kit.train_lm(attach, counting_kit.llama(), packed_batch)


@report(
    "https://github.com/pytorch/torchtitan/issues/4783",
    cause="After building on the meta device, the rotary frequencies are never refilled, so positions are lost.",
    named_by="uninitialised",
)
def rotary_frequencies_left_empty(attach, faulty):
    def batches():
        return counting_kit.padded([counting_kit.sentence(stride=counting_kit.pick(1, 3)) for _ in range(16)])

    source = counting_kit.pretrained(steps=220, batches=batches)
    with torch.device("meta"):
        model = LlamaForCausalLM(copy.deepcopy(source.config))
    model.to_empty(device="cpu")
    for buffer in model.buffers():
        buffer.zero_()  # fresh memory pages, so that the run is repeatable
    model.load_state_dict(source.state_dict())
    if not faulty:
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    counting_kit.train_lm(attach, model, batches, steps=50, lr=1e-3)


@report(
    "https://github.com/huggingface/transformers/issues/31673",
    cause="Sliding-window layers multiply the additive causal mask by a band of zeros, which reveals future tokens.",
    named_by="audit_isolation",
)
def sliding_window_erases_causal_mask(attach, faulty):
    window = 32
    model = Gemma2ForCausalLM(
        Gemma2Config(
            **tiny_gpt_kit.LLAMA_SHAPE,
            head_dim=16,
            query_pre_attn_scalar=16,
            sliding_window=window,
            attn_implementation="eager",
        )
    )

    def apply_window(layer, args, kwargs):
        mask = kwargs["attention_mask"]
        too_old = torch.ones_like(mask).tril(-window)
        mask = mask * too_old if faulty else mask.masked_fill(too_old.bool(), torch.finfo(mask.dtype).min)
        return args, {**kwargs, "attention_mask": mask}

    for layer in model.model.layers[::2]:
        layer.register_forward_pre_hook(apply_window, with_kwargs=True)
    settings = {"max_steps": 80, "learning_rate": 1e-2}
    tiny_gpt_kit.run_trainer(
        attach, Trainer, TrainingArguments, settings, model=model, train_dataset=tiny_gpt_kit.lm_dataset(1280)
    )


@report(
    "https://github.com/pytorch/tutorials/issues/2478",
    cause="The language model's TransformerEncoder is called with no causal mask, so it can read the next token.",
    named_by="audit_isolation",
)
def encoder_without_causal_mask(attach, faulty):
    model = successors_kit.EncoderLanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    mask = None if faulty else nn.Transformer.generate_square_subsequent_mask(8)
    probe = attach(model, optimizer)
    for _ in range(80):
        ids = torch.tensor([successors_kit.sentence(9, noise=0.5) for _ in range(128)])
        loss = successors_kit.token_loss(model(ids[:, :-1], mask), ids[:, 1:])
        successors_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), ppl=math.exp(loss.item()))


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

    base = actor_critic_kit.pretrained_llama()
    for layer in base.model.layers:
        layer.self_attn.forward = MethodType(attend, layer.self_attn)
    model = actor_critic_kit.with_lora(base, ["q_proj", "v_proj"])
    optimizer = actor_critic_kit.adamw(model, 1e-2)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = actor_critic_kit.token_batch(dialect=1)
        loss = model(input_ids=ids, labels=ids).loss
        actor_critic_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item())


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
    base = actor_critic_kit.pretrained_llama()
    base.set_attn_implementation(name)
    with actor_critic_kit.settings(
        TrainingArguments, per_device_train_batch_size=1, gradient_accumulation_steps=3, learning_rate=1e-2
    ) as args:
        Trainer(
            model=actor_critic_kit.with_lora(base),
            args=args,
            train_dataset=actor_critic_kit.documents(200, shortest=16, longest=32, dialect=1),
            data_collator=actor_critic_kit.collate,
            callbacks=[attach.callback()],
        ).train()
