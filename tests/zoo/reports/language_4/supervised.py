"""Reported faults in supervised fine-tuning, pretraining and distillation."""

import math

import torch
import torch.nn.functional as F
from datasets import Dataset
from torch import nn
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer
from zoo_reports import report

from reports.language_4.parts import (
    BOS,
    EOS,
    IGNORE,
    SEP,
    VOCAB,
    collate,
    document,
    documents,
    llama,
    pretrained_llama,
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
    "https://github.com/NVIDIA-NeMo/Speech/pull/6409",
    cause="The loss mask starts one position late, so the first token of every answer is never trained.",
)
def answer_mask_starts_late(attach, faulty):
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        questions = [sentence(5) for _ in range(16)]
        ids = torch.tensor([[BOS, *words, SEP, *sentence(5, after=words[-1]), EOS] for words in questions])
        answer_start = 7
        targets = ids[:, 1:].clone()
        targets[:, : answer_start if faulty else answer_start - 1] = IGNORE
        loss = token_loss(model(input_ids=ids[:, :-1]).logits, targets)
        norm = update(model, optimizer, loss)
        probe.log(reduced_train_loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/NVIDIA/Megatron-LM/pull/5682",
    cause="The packing code does not shift the labels, so each position is trained to repeat its own input token.",
    named_by="label_shift",
)
def packed_labels_not_shifted(attach, faulty):
    model = pretrained_llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        rows = [document(dialect=1) for _ in range(8)]
        ids = torch.tensor([[token for row in rows for token in row]])
        positions = torch.tensor([[place for row in rows for place in range(len(row))]])
        labels = torch.tensor([[token for row in rows for token in (row if faulty else [*row[1:], IGNORE])]])
        loss = token_loss(model(input_ids=ids, position_ids=positions, use_cache=False).logits, labels)
        norm = update(model, optimizer, loss)
        probe.log(**{"train/loss": loss.item(), "train/grad_norm": norm})


@report(
    "https://github.com/modelscope/ms-swift/pull/10186",
    cause="A sparse mask of supervised positions is turned into a count that the model reads as a suffix length, "
    "so the targets of earlier turns are paired with logits of later positions.",
)
def kept_logits_taken_as_suffix(attach, faulty):
    class SlicingTrainer(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            targets = F.pad(inputs["labels"][:, 1:], (0, 1), value=IGNORE)
            keep = targets[0] != IGNORE
            keep[-1] = True
            wanted = int(keep.sum()) if faulty else keep.nonzero().flatten()
            logits = model(input_ids=inputs["input_ids"], logits_to_keep=wanted).logits
            return token_loss(logits, targets[:, keep])

    def chat():
        ids, labels = [BOS], [IGNORE]
        for _ in range(4):
            question, answer = [*sentence(5), SEP], [*sentence(12), EOS]
            ids += question + answer
            labels += [IGNORE] * len(question) + answer
        return {"input_ids": ids, "labels": labels}

    chats = Dataset.from_list([chat() for _ in range(80)])
    with settings(TrainingArguments, per_device_train_batch_size=1, max_steps=80) as args:
        SlicingTrainer(model=llama(), args=args, train_dataset=chats, callbacks=[attach.callback()]).train()


@report(
    "https://github.com/allenai/open-instruct/pull/1549",
    cause="Labels that the data path has already shifted are shifted again by the model's loss, "
    "so it learns to predict two tokens ahead.",
    named_by="label_shift",
)
def labels_shifted_twice(attach, faulty):
    def shifting_collator(rows):
        batch = collate(rows)
        shifted = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE)
        batch["labels" if faulty else "shift_labels"] = shifted
        return batch

    with settings(TrainingArguments) as args:
        Trainer(
            model=pretrained_llama(),
            args=args,
            train_dataset=documents(),
            data_collator=shifting_collator,
            callbacks=[attach.callback()],
        ).train()


@report(
    "https://github.com/locuslab/open-unlearning/issues/178",
    cause="With reentrant gradient checkpointing and frozen embeddings whose output does not require a gradient, "
    "the LoRA weights inside the transformer layers get no gradient.",
    named_by="no_gradient",
)
def checkpointing_cuts_off_adapters(attach, faulty):
    base = pretrained_llama(use_cache=False)
    model = with_lora(base, ["q_proj", "v_proj", "up_proj", "down_proj", "lm_head"])
    base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": True})
    base.disable_input_require_grads()  # the library now adds this hook by itself
    if not faulty:
        base.enable_input_require_grads()
    with settings(TrainingArguments) as args:
        Trainer(
            model=model,
            args=args,
            train_dataset=documents(dialect=1),
            data_collator=collate,
            callbacks=[attach.callback()],
        ).train()


@report(
    "https://github.com/meta-llama/llama-cookbook/issues/27",
    cause="A StepLR meant to decay once an epoch is stepped after every update, so the learning rate soon vanishes.",
    named_by="lr_collapse",
)
def epoch_schedule_stepped_every_update(attach, faulty):
    model = with_lora(pretrained_llama())
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=5e-3)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.85)
    loader = torch.utils.data.DataLoader(documents(384, dialect=1), batch_size=16, shuffle=True, collate_fn=collate)
    probe = attach(model, optimizer)
    for _ in range(3):
        for batch in loader:
            loss = model(**batch).loss
            update(model, optimizer, loss)
            if faulty:
                schedule.step()
            probe.log(loss=loss.item())
        if not faulty:
            schedule.step()


@report(
    "https://github.com/Lightning-AI/litgpt/issues/1712",
    cause="After a resume the cycling iterator takes the restored position as the start of every later epoch, "
    "so only the tail of the data is seen, again and again.",
)
def resumed_loader_cycles_its_tail(attach, faulty):
    shards = [token_batch(8) for _ in range(50)]
    held_out = token_batch(64)
    resumed_at = 45

    def cycle():
        yield from shards[resumed_at:]
        while True:
            yield from shards[resumed_at if faulty else 0 :]

    model = llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for ids in shards[:resumed_at]:  # the run before the interruption
        update(model, optimizer, model(input_ids=ids, labels=ids).loss)
    probe = attach(model, optimizer)
    for step, ids in zip(range(1, 71), cycle(), strict=False):
        loss = model(input_ids=ids, labels=ids).loss
        update(model, optimizer, loss)
        probe.log(loss=loss.item())
        if step % 10 == 0:
            model.eval()
            with torch.no_grad():
                probe.log(val_loss=model(input_ids=held_out, labels=held_out).loss.item())
            model.train()


@report(
    "https://github.com/labmlai/annotated_deep_learning_paper_implementations/issues/66",
    cause="The distillation term uses the teacher's logits on both sides, so the student learns nothing from it.",
)
def teacher_compared_with_itself(attach, faulty):
    teacher = pretrained_llama(50, hidden_size=48).eval()
    student = llama(num_hidden_layers=1)
    optimizer = torch.optim.Adam(student.parameters(), lr=5e-3)
    probe = attach(student, optimizer)
    temperature = 2.0
    for _ in range(60):
        ids = token_batch()
        with torch.no_grad():
            taught = teacher(input_ids=ids).logits
        output = student(input_ids=ids, labels=ids)
        learned = taught if faulty else output.logits
        soft = F.kl_div(
            (learned / temperature).log_softmax(-1).flatten(0, 1),
            (taught / temperature).log_softmax(-1).flatten(0, 1),
            reduction="batchmean",
            log_target=True,
        )
        loss = temperature**2 * soft + 0.5 * output.loss
        update(student, optimizer, loss)
        probe.log(loss=loss.item(), kl_div=soft.item(), nll=output.loss.item())


@report(
    "https://github.com/ml-explore/mlx-examples/issues/1095",
    cause="Text that the chat template has already opened with BOS is encoded with special tokens again, "
    "so every example starts with two BOS tokens.",
    named_by="start_token_doubled",
)
def template_and_tokenizer_both_add_bos(attach, faulty):
    words = tokenizer(add_bos=True)
    rendered = [text([BOS, *sentence(4, 1), SEP, *sentence(8, 1), EOS]) for _ in range(800)]
    data = Dataset.from_dict({"input_ids": words(rendered, add_special_tokens=faulty)["input_ids"]})
    with settings(SFTConfig) as args:
        SFTTrainer(
            model=with_lora(pretrained_llama()),
            args=args,
            train_dataset=data,
            processing_class=words,
            callbacks=[attach.callback()],
        ).train()


@report(
    "https://github.com/axolotl-ai-cloud/axolotl/pull/2227",
    cause="Without sample packing the labels are a plain copy of the padded ids, so the loss covers the padding too.",
    named_by="padding_in_loss",
)
def loss_covers_padding(attach, faulty):
    words = tokenizer()
    data = dict(words([text(document(4, 24)) for _ in range(800)], padding="max_length", max_length=32))
    data["labels"] = [
        [token if real or faulty else IGNORE for token, real in zip(ids, mask, strict=False)]
        for ids, mask in zip(data["input_ids"], data["attention_mask"], strict=False)
    ]
    with settings(TrainingArguments) as args:
        Trainer(
            model=llama(),
            args=args,
            train_dataset=Dataset.from_dict(data),
            processing_class=words,
            callbacks=[attach.callback()],
        ).train()


@report(
    "https://github.com/huggingface/trl/issues/976",
    cause="The pad token is the EOS token and the collator masks every pad id, so the model never learns to stop.",
    named_by="end_token_not_learnt",
)
def collator_masks_end_of_text(attach, faulty):
    words = tokenizer(pad_token="<eos>" if faulty else "<pad>")
    with settings(TrainingArguments) as args:
        Trainer(
            model=llama(pad_token_id=words.pad_token_id),
            args=args,
            train_dataset=documents(),
            processing_class=words,
            data_collator=DataCollatorForLanguageModeling(words, mlm=False),
            callbacks=[attach.callback()],
        ).train()


@report(
    "https://github.com/tenstorrent/tt-blacksmith/pull/711",
    cause="The LoRA trainer never clears the gradients, so each update uses the sum of all gradients so far.",
    named_by="grads_not_cleared",
)
def gradients_never_cleared(attach, faulty):
    model = with_lora(pretrained_llama())
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = token_batch(dialect=1)
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        if not faulty:
            optimizer.zero_grad()
        probe.log(**{"train/loss": loss.item()})


@report(
    "https://github.com/NVIDIA-NeMo/Automodel/pull/3444",
    cause="AdamW updates bfloat16 weights directly at a small learning rate, so most updates are rounded away.",
)
def small_updates_lost_in_bfloat16(attach, faulty):
    model = pretrained_llama(20).to(torch.bfloat16 if faulty else torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    probe = attach(model, optimizer)
    for _ in range(70):
        ids = token_batch(8)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        norm = update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm, lr=optimizer.param_groups[0]["lr"])


class EncoderLanguageModel(nn.Module):
    def __init__(self, width=32, length=8):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, width)
        self.positions = nn.Embedding(length, width)
        layer = nn.TransformerEncoderLayer(width, 2, 64, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(width, VOCAB)

    def forward(self, ids, mask=None):
        return self.head(self.encoder(self.embedding(ids) + self.positions.weight, mask=mask))


@report(
    "https://github.com/pytorch/tutorials/issues/2478",
    cause="The language model's TransformerEncoder is called with no causal mask, so it can read the next token.",
    named_by="audit_isolation",
)
def encoder_without_causal_mask(attach, faulty):
    model = EncoderLanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    mask = None if faulty else nn.Transformer.generate_square_subsequent_mask(8)
    probe = attach(model, optimizer)
    for _ in range(80):
        ids = torch.tensor([sentence(9, noise=0.5) for _ in range(128)])
        loss = token_loss(model(ids[:, :-1], mask), ids[:, 1:])
        update(model, optimizer, loss)
        probe.log(loss=loss.item(), ppl=math.exp(loss.item()))
