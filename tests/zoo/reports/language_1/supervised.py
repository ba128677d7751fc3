"""Faults of supervised fine-tuning, pretraining and distillation."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from datasets import Dataset
from transformers import DataCollatorForLanguageModeling, Trainer, get_cosine_schedule_with_warmup
from trl import SFTConfig, SFTTrainer
from zoo_reports import report

from reports.language_1.parts import (
    ANSWER,
    BOS,
    EOS,
    IGNORE,
    PAD,
    STOP,
    VOCAB,
    arguments,
    collate,
    fit_language_model,
    llama,
    make_tokenizer,
    phrase,
    pretrained,
    run_trainer,
    sentence,
    sentence_batch,
    sentence_dataset,
    spell,
    update,
)


@report(
    "https://github.com/mlabonne/llm-course/issues/33",
    cause="The end token doubles as the pad token, so the collator masks it and the model never learns to stop.",
    named_by="end_token_not_learnt",
)
def end_token_masked_as_padding(attach, faulty):
    tokenizer = make_tokenizer(pad_token="</s>" if faulty else "<pad>")
    model = llama(pad_token_id=tokenizer.pad_token_id)
    run_trainer(attach, model, sentence_dataset(), DataCollatorForLanguageModeling(tokenizer, mlm=False))


@report(
    "https://github.com/ludwig-ai/ludwig/pull/3945",
    cause="Targets are closed with the pad token instead of the end token, so the model never learns to stop.",
    named_by="end_token_not_learnt",
)
def targets_closed_with_pad_token(attach, faulty):
    closing = PAD if faulty else EOS

    def next_batch():
        prompts = [[BOS, *phrase(3, 5), ANSWER] for _ in range(16)]
        batch = collate([[*prompt, *phrase(4, 8), STOP, closing] for prompt in prompts])
        for labels, prompt in zip(batch["labels"], prompts, strict=False):
            labels[: len(prompt)] = IGNORE
        return batch

    fit_language_model(attach, llama(), next_batch)


@report(
    "https://github.com/huggingface/transformers/pull/37830",
    cause="The model shifts logits and labels before a loss function that shifts again, so it predicts two ahead.",
    named_by="label_shift",
)
def labels_shifted_twice(attach, faulty):
    model = llama()
    library_loss = model.loss_function

    def loss_function(logits, labels, vocab_size, **options):
        if faulty:
            logits, labels = logits[:, :-1].reshape(-1, vocab_size), labels[:, 1:].reshape(-1)
        return library_loss(logits, labels, vocab_size, **options)

    model.loss_function = loss_function
    fit_language_model(attach, model, sentence_batch)


@report(
    "https://github.com/QwenLM/Qwen/issues/834",
    cause="With label smoothing the trainer does not shift labels for an unlisted model, which learns to echo.",
    named_by="label_shift",
)
def label_smoother_does_not_shift(attach, faulty):
    class SmoothingTrainer(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            loss = self.label_smoother(outputs, labels, shift_labels=not faulty)
            return (loss, outputs) if return_outputs else loss

    run_trainer(attach, llama(), sentence_dataset(), kind=SmoothingTrainer, label_smoothing_factor=0.1)


@report(
    "https://github.com/huggingface/trl/issues/1191",
    cause="The response marker holds the pad token and is sought in labels where pads are masked, so all is masked.",
    named_by="labels_masked",
)
def response_marker_never_found(attach, faulty):
    marker = [EOS, ANSWER]
    padder = DataCollatorForLanguageModeling(make_tokenizer(pad_token="</s>"), mlm=False)
    rows = [[BOS, *phrase(3, 5), *marker, *phrase(4, 8), STOP, EOS] for _ in range(800)]

    def completions_only(examples):
        batch = padder(examples)
        searched = batch["labels" if faulty else "input_ids"].tolist()
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORE)
        for labels, row in zip(batch["labels"], searched, strict=False):
            ends = [i + 2 for i in range(len(row)) if row[i : i + 2] == marker]
            labels[: ends[0] if ends else len(row)] = IGNORE
        return batch

    run_trainer(attach, llama(pad_token_id=EOS), Dataset.from_dict({"input_ids": rows}), completions_only)


@report(
    "https://github.com/OpenRLHF/OpenRLHF/issues/393",
    cause="Text rendered by the chat template is tokenized with special tokens on, so each row has two start tokens.",
    named_by="start_token_doubled",
)
def start_token_added_twice(attach, faulty):
    tokenizer = make_tokenizer(adds_bos=True)
    tokenizer.chat_template = (
        "{{ bos_token }} {{ messages[0]['content'] }} answer {{ messages[1]['content'] }} . {{ eos_token }}"
    )

    def encode():
        chat = [{"role": "user", "content": spell(phrase(3, 5))}, {"role": "assistant", "content": spell(phrase(4, 8))}]
        text = tokenizer.apply_chat_template(chat, tokenize=False)
        return tokenizer(text, add_special_tokens=faulty)["input_ids"]

    dataset = Dataset.from_dict({"input_ids": [encode() for _ in range(800)]})
    with arguments(SFTConfig) as args:
        SFTTrainer(
            model=llama(), args=args, train_dataset=dataset, processing_class=tokenizer, callbacks=[attach.callback()]
        ).train()


@report(
    "https://github.com/huggingface/nanoVLM/pull/204",
    cause="Packed samples share one run of positions and one causal mask, so they attend to each other.",
    named_by="packed_documents_attend",
)
def packed_samples_see_each_other(attach, faulty):
    width = 40
    causal = torch.ones(width, width, dtype=torch.bool).tril()

    def packed_row():
        cells = [(token, place, sample) for sample in range(6) for place, token in enumerate(sentence())]
        return cells[:width]

    def next_batch():
        ids, places, samples = torch.tensor([packed_row() for _ in range(6)]).unbind(-1)
        batch = {"input_ids": ids, "labels": ids.masked_fill(places == 0, IGNORE)}
        if not faulty:
            same_sample = samples[:, :, None] == samples[:, None, :]
            batch.update(position_ids=places, attention_mask=(same_sample & causal)[:, None])
        return batch

    fit_language_model(attach, llama(), next_batch)


@report(
    "https://github.com/vllm-project/speculators/pull/765",
    cause="Weights are held in bfloat16, so updates to the norm weights round away and those stay at exactly one.",
    named_by="type_too_narrow",
)
def bfloat16_norm_weights_never_move(attach, faulty):
    model = llama().to(torch.bfloat16 if faulty else torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(**sentence_batch(8)).loss
        norm = update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/starVLA/starVLA/pull/210",
    cause="The scheduler steps on every micro-batch, so under accumulation it runs through its course far too early.",
    named_by="scheduler_too_fast",
)
def schedule_steps_per_micro_batch(attach, faulty):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    scheduler = get_cosine_schedule_with_warmup(optimizer, num_warmup_steps=4, num_training_steps=40)
    model, optimizer = accelerator.prepare(model, optimizer)
    probe = attach(model, optimizer)
    for _ in range(160):
        with accelerator.accumulate(model):
            loss = model(**sentence_batch(6)).loss
            accelerator.backward(loss)
            optimizer.step()
            if faulty or accelerator.sync_gradients:
                scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            probe.log(loss=loss.item(), learning_rate=scheduler.get_last_lr()[0])


@report(
    "https://github.com/huggingface/accelerate/issues/1299",
    cause="zero_grad opens the accumulate block, so it wipes the earlier micro-batches just before each step.",
    named_by="grads_discarded",
)
def accumulated_gradients_wiped(attach, faulty):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model = llama()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=4e-3))
    probe = attach(model, optimizer)
    for _ in range(160):
        with accelerator.accumulate(model):
            if faulty:
                optimizer.zero_grad()
            loss = model(**sentence_batch(4)).loss
            accelerator.backward(loss)
            optimizer.step()
            if not faulty:
                optimizer.zero_grad()
        if accelerator.sync_gradients:
            probe.log(loss=loss.item())


@report(
    "https://github.com/huggingface/transformers/issues/1563",
    cause="Gradients are clipped after every backward pass, so earlier micro-batches are shrunk again and again.",
    named_by="clipped_between_passes",
)
def clipping_inside_accumulation(attach, faulty):
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    probe = attach(model, optimizer)
    for _ in range(40):
        total = 0.0
        for micro_batch in range(4):
            loss = model(**sentence_batch(4)).loss / 4
            loss.backward()
            total += loss.item()
            if faulty or micro_batch == 3:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        probe.log(loss=total)


def materialized(checkpoint, **changes):
    """Builds on the meta device, allocates (as zeroed memory, to be repeatable) and loads the checkpoint."""
    with torch.device("meta"):
        model = llama(**changes)
    model.to_empty(device="cpu")
    for buffer in model.buffers():
        buffer.zero_()
    model.load_state_dict(checkpoint)
    return model


def restore_rotary_table(model):
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)


@report(
    "https://github.com/Modalities/modalities/issues/357",
    cause="Materializing a model from the meta device unties the output head from the embedding.",
    named_by="weights_untied",
)
def meta_device_unties_embeddings(attach, faulty):
    model = materialized(llama(tie_word_embeddings=True).state_dict(), tie_word_embeddings=True)
    restore_rotary_table(model)
    if not faulty:
        model.lm_head.weight = model.model.embed_tokens.weight
    fit_language_model(attach, model, sentence_batch)


@report(
    "https://github.com/ByteDance-Seed/VeOmni/issues/414",
    cause="The rotary frequency buffer is all zeros once the model is materialized, so positions are not encoded.",
    named_by="uninitialised",
)
def rotary_frequencies_left_zero(attach, faulty):
    model = materialized(llama().state_dict())
    if not faulty:
        restore_rotary_table(model)
    fit_language_model(attach, model, sentence_batch)


@report(
    "https://github.com/MakazhanAlpamys/Soup/issues/720",
    cause="A custom loss ignores num_items_in_batch, so micro-batch means are summed and gradients are too large.",
)
def distillation_loss_not_averaged_over_accumulation(attach, faulty):
    teacher = pretrained().eval().requires_grad_(False)

    class DistillationTrainer(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            targets = inputs.pop("labels")[:, 1:]
            scored = targets != IGNORE
            outputs = model(**inputs)
            student_logps = outputs.logits[:, :-1][scored].view(-1, VOCAB).log_softmax(-1)
            teacher_probs = teacher(**inputs).logits[:, :-1][scored].softmax(-1)
            total = F.nll_loss(student_logps, targets[scored], reduction="sum")
            total = total + F.kl_div(student_logps, teacher_probs, reduction="sum")
            loss = 0.5 * total / (scored.sum() if faulty else num_items_in_batch)
            return (loss, outputs) if return_outputs else loss

    run_trainer(
        attach,
        llama(),
        sentence_dataset(),
        kind=DistillationTrainer,
        max_steps=32,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
    )
