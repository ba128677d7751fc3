"""Pretraining, supervised fine-tuning and distillation."""

import copy
import functools
import io
import operator

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from datasets import Dataset
from transformers import (
    DataCollatorForLanguageModeling,
    LlamaForCausalLM,
    RoFormerConfig,
    RoFormerForCausalLM,
    get_cosine_schedule_with_warmup,
)
from transformers.loss.loss_utils import ForCausalLMLoss
from trl import SFTConfig, SFTTrainer
from zoo_reports import report

from reports.language_2.parts import (
    BOS,
    EOS,
    SIZES,
    TOKEN_IDS,
    VOCAB,
    adamw,
    as_text,
    collate,
    counting,
    llama,
    make_tokenizer,
    padded,
    pick,
    pretrained,
    run_trainer,
    sentence,
    text_batch,
    token_dataset,
    train_lm,
    update,
    with_lora,
)


@report(
    "https://github.com/huggingface/transformers/pull/47395",
    cause="The model shifts the labels itself and the library loss shifts them again, so it learns the token after "
    "next.",
    named_by="label_shift",
)
def labels_shifted_by_model_and_by_loss(attach, faulty):
    def loss_function(logits, labels, vocab_size, **kwargs):
        logits, labels = logits[:, :-1].reshape(-1, vocab_size), labels[:, 1:].reshape(-1)
        return ForCausalLMLoss(logits, labels, vocab_size, shift_labels=None if faulty else labels, **kwargs)

    model = llama()
    model.loss_function = loss_function
    run_trainer(attach, {"model": model, "train_dataset": token_dataset(), "data_collator": collate})


@report(
    "https://github.com/huggingface/transformers/issues/23530",
    cause="The pad token is set to the end token, so the collator masks every real end token out of the labels.",
    named_by="end_token_not_learnt",
)
def end_token_masked_as_padding(attach, faulty):
    tokenizer = make_tokenizer()
    if faulty:
        tokenizer.pad_token = tokenizer.eos_token
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    run_trainer(
        attach,
        {"model": llama(), "train_dataset": token_dataset(), "data_collator": collator, "processing_class": tokenizer},
    )


@report(
    "https://github.com/huggingface/transformers/issues/48745",
    cause="The decoder is given a bidirectional mask, so every position can see the token it has to predict.",
    named_by="audit_isolation",
)
def decoder_attends_to_the_future(attach, faulty):
    def lose_causality(module, args, kwargs):
        return args, {**kwargs, "attention_mask": None}

    config = RoFormerConfig(**TOKEN_IDS, **SIZES, is_decoder=True, max_position_embeddings=32, use_cache=False)
    model = RoFormerForCausalLM(config)
    if faulty:
        model.roformer.encoder.register_forward_pre_hook(lose_causality, with_kwargs=True)
    train_lm(attach, model, lambda: text_batch(shortest=12, longest=12), steps=80, lr=5e-3)


@report(
    "https://github.com/workofart/ml-by-hand/pull/85",
    cause="The weights are stored in bfloat16 with no float32 master copy, so updates to weights near one round away.",
    named_by="type_too_narrow",
)
def no_master_weights_under_bfloat16(attach, faulty):
    model = llama().to(torch.bfloat16 if faulty else torch.float32)
    optimizer = adamw(model, lr=6e-4)
    probe = attach(model, optimizer)
    for _ in range(70):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(**text_batch(8)).loss
        probe.log(loss=loss.item(), grad_norm=update(model, optimizer, loss))


@report(
    "https://github.com/huggingface/accelerate/issues/2341",
    cause="model.zero_grad() inside accelerator.accumulate clears the gradients after every micro-batch, so only the "
    "last one counts.",
    named_by="grads_discarded",
)
def model_zero_grad_defeats_accumulation(attach, faulty):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model = llama()
    model, optimizer = accelerator.prepare(model, adamw(model))
    probe = attach(model, optimizer)
    for _ in range(160):
        with accelerator.accumulate(model):
            loss = model(**text_batch(2)).loss
            accelerator.backward(loss)
            optimizer.step()
            (model if faulty else optimizer).zero_grad()
        if accelerator.sync_gradients:
            probe.log(loss=loss.item())


@report(
    "https://github.com/PrimeIntellect-ai/prime-diloco/issues/97",
    cause="The data loader's position is not restored on resuming, so training starts again from the first shard.",
)
def resume_rereads_the_first_shards(attach, faulty):
    shards = [text_batch() for _ in range(60)]
    model = llama()
    optimizer = adamw(model)
    probe = attach(model, optimizer)

    def train(batches):
        for batch in batches:
            loss = model(**batch).loss
            probe.log(loss=loss.item(), grad_norm=update(model, optimizer, loss))

    train(shards[:30])
    file = io.BytesIO()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "position": 30}, file)
    checkpoint = torch.load(io.BytesIO(file.getvalue()))
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    position = 0 if faulty else checkpoint["position"]
    train(shards[position : position + 30])


@report(
    "https://github.com/huggingface/transformers/pull/45079",
    cause="The resized output head is not marked as initialised, so post_init replaces its pretrained weights with "
    "random ones.",
)
def resized_head_initialised_again(attach, faulty):
    model = pretrained(tie_word_embeddings=False)
    model.resize_token_embeddings(VOCAB + 8)
    if faulty:  # what post_init did to a head that lacked the mark
        torch.nn.init.normal_(model.lm_head.weight, std=model.config.initializer_range)
    data = token_dataset()
    run_trainer(attach, {"model": model, "train_dataset": data, "data_collator": collate}, learning_rate=1e-3)


@report(
    "https://github.com/peremartra/optipfair/issues/34",
    cause="Padding positions are counted in both distillation losses, so much of the signal is about padding.",
    named_by="padding_in_loss",
)
def distillation_counts_padding(attach, faulty):
    teacher, student, temperature = pretrained().eval(), llama(num_hidden_layers=1), 2.0
    optimizer = adamw(student)
    probe = attach(student, optimizer)
    for _ in range(50):
        batch = padded([sentence(4, 24) for _ in range(12)])
        ids, mask = batch["input_ids"], batch["attention_mask"]
        labels = (ids if faulty else batch["labels"])[:, 1:]
        counted = labels != -100
        with torch.no_grad():
            taught = teacher(input_ids=ids, attention_mask=mask).logits[:, :-1][counted]
        logits = student(input_ids=ids, attention_mask=mask).logits[:, :-1][counted]
        task_loss = F.cross_entropy(logits, labels[counted])
        soft_loss = temperature**2 * F.kl_div(
            (logits / temperature).log_softmax(-1), (taught / temperature).softmax(-1), reduction="batchmean"
        )
        loss = 0.5 * task_loss + 0.5 * soft_loss
        update(student, optimizer, loss)
        probe.log(loss=loss.item(), task_loss=task_loss.item(), logits_loss=soft_loss.item())


@report(
    "https://github.com/MeetKai/functionary/issues/265",
    cause="Examples are packed into one row under a plain causal mask, so each attends to the examples before it.",
    named_by="packed_documents_attend",
)
def packed_examples_see_each_other(attach, faulty):
    def packed_batch():
        examples = [sentence(stride=pick(1, 2)) for _ in range(8)]
        ids = torch.tensor([functools.reduce(operator.iadd, examples, [])])
        batch = {"input_ids": ids, "labels": ids.masked_fill(ids == BOS, -100)}
        if faulty:
            return {**batch, "attention_mask": torch.ones_like(ids)}
        owner = (ids[0] == BOS).cumsum(0)
        return {**batch, "attention_mask": (owner[:, None] == owner[None]).tril()[None, None]}

    train_lm(attach, llama(), packed_batch)


@report(
    "https://github.com/huggingface/trl/pull/3328",
    cause="The chat template writes the start token and the tokenizer adds another, so every example starts with two.",
    named_by="start_token_doubled",
)
def start_token_added_twice(attach, faulty):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %} {{ m.content }} {{ eos_token }}{% endfor %}"

    def example():
        words = counting(pick(8, 14))
        turns = [{"role": "user", "content": as_text(words[:4])}, {"role": "assistant", "content": as_text(words[4:])}]
        text = tokenizer.apply_chat_template(turns, tokenize=False)
        return {"input_ids": tokenizer(text, add_special_tokens=faulty)["input_ids"]}

    data = Dataset.from_list([example() for _ in range(400)])
    run_trainer(attach, {"model": llama(), "train_dataset": data, "processing_class": tokenizer}, SFTTrainer, SFTConfig)


@report(
    "https://github.com/huggingface/peft/issues/334",
    cause="Tokens are added to the vocabulary but LoRA leaves the embeddings and head frozen, so they are never "
    "learned.",
    named_by="targets_frozen",
)
def added_tokens_stay_frozen_under_lora(attach, faulty):
    base = pretrained()
    base.resize_token_embeddings(VOCAB + 3)
    end_context, begin_target, end_target = range(VOCAB, VOCAB + 3)
    model = with_lora(
        base, target_modules=["q_proj", "v_proj"], modules_to_save=None if faulty else ["embed_tokens", "lm_head"]
    )
    runs = [counting(8) for _ in range(480)]
    rows = [[BOS, *run[:4], end_context, begin_target, *run[4:], end_target, EOS] for run in runs]
    data = Dataset.from_dict({"input_ids": rows})
    run_trainer(attach, {"model": model, "train_dataset": data, "data_collator": collate}, learning_rate=8e-3)


@report(
    "https://github.com/pytorch/torchtitan/issues/4783",
    cause="After building on the meta device, the rotary frequencies are never refilled, so positions are lost.",
    named_by="uninitialised",
)
def rotary_frequencies_left_empty(attach, faulty):
    def batches():
        return padded([sentence(stride=pick(1, 3)) for _ in range(16)])

    source = pretrained(steps=220, batches=batches)
    with torch.device("meta"):
        model = LlamaForCausalLM(copy.deepcopy(source.config))
    model.to_empty(device="cpu")
    for buffer in model.buffers():
        buffer.zero_()  # fresh memory pages, so that the run is repeatable
    model.load_state_dict(source.state_dict())
    if not faulty:
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    train_lm(attach, model, batches, steps=50, lr=1e-3)


@report(
    "https://github.com/huggingface/transformers/pull/34198",
    cause="Each micro-batch's loss is averaged over its own tokens, so tokens of short micro-batches weigh far more.",
    named_by="uneven_accumulation",
)
def accumulation_averages_the_averages(attach, faulty):
    accumulation = 4

    def loss_function(outputs, labels, num_items_in_batch=None):
        if faulty:
            return ForCausalLMLoss(outputs.logits, labels, VOCAB) / accumulation
        return ForCausalLMLoss(outputs.logits, labels, VOCAB, num_items_in_batch)

    data = token_dataset(200, shortest=2, longest=60)
    run_trainer(
        attach,
        {"model": llama(), "train_dataset": data, "data_collator": collate, "compute_loss_func": loss_function},
        max_steps=40,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=accumulation,
    )


@report(
    "https://github.com/sgl-project/SpecForge/issues/364",
    cause="The schedule is sized in micro-batches but advanced per update, so warm-up drags on and decay never comes.",
)
def schedule_sized_in_micro_batches(attach, faulty):
    micro_batches, accumulation = 200, 4
    model = llama()
    optimizer = adamw(model, lr=3e-2)
    total = micro_batches if faulty else micro_batches // accumulation
    schedule = get_cosine_schedule_with_warmup(optimizer, total // 10, total)
    probe = attach(model, optimizer)
    for step in range(1, micro_batches + 1):
        loss = model(**text_batch(4, shortest=10, longest=10)).loss
        (loss / accumulation).backward()
        if step % accumulation == 0:
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            probe.log(loss=loss.item(), lr=schedule.get_last_lr()[0])
