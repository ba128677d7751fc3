"""Public reports whose cause lay in distillation."""

import random

import torch
import torch.nn.functional as F
from transformers import (
    Trainer,
    TrainingArguments,
)
from zoo_reports import report

from reports.kits import actor_critic_kit, counting_kit, successors_kit, tiny_gpt_kit, walks_kit


@report(
    "https://github.com/MakazhanAlpamys/Soup/issues/720",
    cause="A custom loss ignores num_items_in_batch, so micro-batch means are summed and gradients are too large.",
)
def distillation_loss_not_averaged_over_accumulation(attach, faulty):
    teacher = walks_kit.pretrained().eval().requires_grad_(False)

    class DistillationTrainer(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            targets = inputs.pop("labels")[:, 1:]
            scored = targets != walks_kit.IGNORE
            outputs = model(**inputs)
            student_logps = outputs.logits[:, :-1][scored].view(-1, walks_kit.VOCAB).log_softmax(-1)
            teacher_probs = teacher(**inputs).logits[:, :-1][scored].softmax(-1)
            total = F.nll_loss(student_logps, targets[scored], reduction="sum")
            total = total + F.kl_div(student_logps, teacher_probs, reduction="sum")
            loss = 0.5 * total / (scored.sum() if faulty else num_items_in_batch)
            return (loss, outputs) if return_outputs else loss

    walks_kit.run_trainer(
        attach,
        walks_kit.llama(),
        walks_kit.sentence_dataset(),
        kind=DistillationTrainer,
        max_steps=32,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
    )


@report(
    "https://github.com/peremartra/optipfair/issues/34",
    cause="Padding positions are counted in both distillation losses, so much of the signal is about padding.",
    named_by="padding_in_loss",
)
def distillation_counts_padding(attach, faulty):
    teacher, student, temperature = counting_kit.pretrained().eval(), counting_kit.llama(num_hidden_layers=1), 2.0
    optimizer = counting_kit.adamw(student)
    probe = attach(student, optimizer)
    for _ in range(50):
        batch = counting_kit.padded([counting_kit.sentence(4, 24) for _ in range(12)])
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
        counting_kit.update(student, optimizer, loss)
        probe.log(loss=loss.item(), task_loss=task_loss.item(), logits_loss=soft_loss.item())


@report(
    "https://github.com/agokrani/distillKitPlus/issues/5",
    cause="A custom distillation loss is a mean per micro-batch and nothing divides it by the accumulation steps.",
)
def distillation_loss_summed_over_accumulation(attach, faulty):
    teacher = tiny_gpt_kit.pretrained(tiny_gpt_kit.llama()).eval()

    class DistillationTrainer(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            with torch.no_grad():
                soft = (teacher(input_ids=inputs["input_ids"]).logits / 2).softmax(-1).flatten(0, 1)
            guess = (outputs.logits / 2).log_softmax(-1).flatten(0, 1)
            loss = 0.5 * outputs.loss + 0.5 * 4 * F.kl_div(guess, soft, reduction="batchmean")
            if not faulty:
                loss = loss / self.args.gradient_accumulation_steps
            return (loss, outputs) if return_outputs else loss

    settings = {"max_steps": 30, "gradient_accumulation_steps": 4, "per_device_train_batch_size": 4}
    tiny_gpt_kit.run_trainer(
        attach,
        DistillationTrainer,
        TrainingArguments,
        settings,
        model=tiny_gpt_kit.llama(num_hidden_layers=1),
        train_dataset=tiny_gpt_kit.lm_dataset(),
    )


@report(
    "https://github.com/labmlai/annotated_deep_learning_paper_implementations/issues/66",
    cause="The distillation term uses the teacher's logits on both sides, so the student learns nothing from it.",
)
def teacher_compared_with_itself(attach, faulty):
    teacher = successors_kit.pretrained_llama(50, hidden_size=48).eval()
    student = successors_kit.llama(num_hidden_layers=1)
    optimizer = torch.optim.Adam(student.parameters(), lr=5e-3)
    probe = attach(student, optimizer)
    temperature = 2.0
    for _ in range(60):
        ids = successors_kit.token_batch()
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
        successors_kit.update(student, optimizer, loss)
        probe.log(loss=loss.item(), kl_div=soft.item(), nll=output.loss.item())


@report(
    "https://github.com/modelscope/ms-swift/issues/6857",
    cause="The supervised term of the distillation loss is also added on on-policy batches, so the student is "
    "trained to repeat its own samples.",
)
def supervised_term_on_own_samples(attach, faulty):
    teacher, model = (
        actor_critic_kit.pretrained_llama(50).requires_grad_(False).eval(),
        actor_critic_kit.llama(num_hidden_layers=1),
    )
    optimizer = actor_critic_kit.adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids, on_policy = actor_critic_kit.token_batch(16, 10), random.random() < 0.5
        if on_policy:
            ids, _ = actor_critic_kit.roll_out(model, ids[:, :4], 6)
        labels = ids.clone()
        labels[:, :4] = actor_critic_kit.IGNORE
        output = model(input_ids=ids, labels=labels)
        loss = actor_critic_kit.divergence(output.logits, teacher(input_ids=ids).logits)[:, 3:-1].mean()
        if faulty or not on_policy:
            loss = loss + 0.5 * output.loss
        norm = actor_critic_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/modelscope/ms-swift/pull/8436",
    cause="Neither logits nor labels are shifted before masking, so distillation skips the first answer token and "
    "includes the prediction after the end token.",
)
def distillation_mask_not_shifted(attach, faulty):
    teacher, model = (
        actor_critic_kit.pretrained_llama(50).requires_grad_(False).eval(),
        actor_critic_kit.llama(num_hidden_layers=1),
    )
    optimizer = actor_critic_kit.adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids, _ = actor_critic_kit.roll_out(model, actor_critic_kit.token_batch(16, 6), 5)
        labels = F.pad(ids[:, 6:], (6, 0), value=actor_critic_kit.IGNORE)
        if not faulty:
            labels = labels.roll(-1, dims=1)
        losses = actor_critic_kit.divergence(model(input_ids=ids).logits, teacher(input_ids=ids).logits)
        loss = actor_critic_kit.masked_mean(losses, labels != actor_critic_kit.IGNORE)
        norm = actor_critic_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)
