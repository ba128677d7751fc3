"""Public reports whose cause lay in accumulation, clipping, schedules and resuming."""

import copy
import io
import math

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from transformers import (
    get_cosine_schedule_with_warmup,
)
from transformers.loss.loss_utils import ForCausalLMLoss
from zoo_reports import report

from reports.kits import counting_kit, successors_kit, tiny_gpt_kit, walks_kit


@report(
    "https://github.com/starVLA/starVLA/pull/210",
    cause="The scheduler steps on every micro-batch, so under accumulation it runs through its course far too early.",
    named_by="scheduler_too_fast",
)
def schedule_steps_per_micro_batch(attach, faulty):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model = walks_kit.llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    scheduler = get_cosine_schedule_with_warmup(optimizer, num_warmup_steps=4, num_training_steps=40)
    model, optimizer = accelerator.prepare(model, optimizer)
    probe = attach(model, optimizer)
    for _ in range(160):
        with accelerator.accumulate(model):
            loss = model(**walks_kit.sentence_batch(6)).loss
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
    model = walks_kit.llama()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=4e-3))
    probe = attach(model, optimizer)
    for _ in range(160):
        with accelerator.accumulate(model):
            if faulty:
                optimizer.zero_grad()
            loss = model(**walks_kit.sentence_batch(4)).loss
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
    model = walks_kit.llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    probe = attach(model, optimizer)
    for _ in range(40):
        total = 0.0
        for micro_batch in range(4):
            loss = model(**walks_kit.sentence_batch(4)).loss / 4
            loss.backward()
            total += loss.item()
            if faulty or micro_batch == 3:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        probe.log(loss=total)


@report(
    "https://github.com/huggingface/accelerate/issues/2341",
    cause="model.zero_grad() inside accelerator.accumulate clears the gradients after every micro-batch, so only the "
    "last one counts.",
    named_by="grads_discarded",
)
def model_zero_grad_defeats_accumulation(attach, faulty):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model = counting_kit.llama()
    model, optimizer = accelerator.prepare(model, counting_kit.adamw(model))
    probe = attach(model, optimizer)
    for _ in range(160):
        with accelerator.accumulate(model):
            loss = model(**counting_kit.text_batch(2)).loss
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
    shards = [counting_kit.text_batch() for _ in range(60)]
    model = counting_kit.llama()
    optimizer = counting_kit.adamw(model)
    probe = attach(model, optimizer)

    def train(batches):
        for batch in batches:
            loss = model(**batch).loss
            probe.log(loss=loss.item(), grad_norm=counting_kit.update(model, optimizer, loss))

    train(shards[:30])
    file = io.BytesIO()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "position": 30}, file)
    checkpoint = torch.load(io.BytesIO(file.getvalue()))
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    position = 0 if faulty else checkpoint["position"]
    train(shards[position : position + 30])


@report(
    "https://github.com/huggingface/transformers/pull/34198",
    cause="Each micro-batch's loss is averaged over its own tokens, so tokens of short micro-batches weigh far more.",
    named_by="uneven_accumulation",
)
def accumulation_averages_the_averages(attach, faulty):
    accumulation = 4

    def loss_function(outputs, labels, num_items_in_batch=None):
        if faulty:
            return ForCausalLMLoss(outputs.logits, labels, counting_kit.VOCAB) / accumulation
        return ForCausalLMLoss(outputs.logits, labels, counting_kit.VOCAB, num_items_in_batch)

    data = counting_kit.token_dataset(200, shortest=2, longest=60)
    counting_kit.run_trainer(
        attach,
        {
            "model": counting_kit.llama(),
            "train_dataset": data,
            "data_collator": counting_kit.collate,
            "compute_loss_func": loss_function,
        },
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
    model = counting_kit.llama()
    optimizer = counting_kit.adamw(model, lr=3e-2)
    total = micro_batches if faulty else micro_batches // accumulation
    schedule = get_cosine_schedule_with_warmup(optimizer, total // 10, total)
    probe = attach(model, optimizer)
    for step in range(1, micro_batches + 1):
        loss = model(**counting_kit.text_batch(4, shortest=10, longest=10)).loss
        (loss / accumulation).backward()
        if step % accumulation == 0:
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            probe.log(loss=loss.item(), lr=schedule.get_last_lr()[0])


@report(
    "https://github.com/paiml/entrenar/issues/293",
    cause="The checkpoint holds the adapter weights but not the AdamW moments, so a resumed run restarts them at zero.",
)
def resume_without_optimizer_state(attach, faulty):
    model = get_peft_model(
        tiny_gpt_kit.pretrained(tiny_gpt_kit.llama()), LoraConfig(target_modules="all-linear", lora_alpha=16)
    )
    earlier = tiny_gpt_kit.adamw(model, 1e-2)
    for _ in range(12):
        tiny_gpt_kit.update(model(**tiny_gpt_kit.lm_batch(stride=3)).loss, model, earlier)
    saved_state = copy.deepcopy(earlier.state_dict())

    optimizer = tiny_gpt_kit.adamw(model, 1e-2)
    if not faulty:
        optimizer.load_state_dict(saved_state)
    probe = attach(model, optimizer)
    for _ in range(50):
        loss = model(**tiny_gpt_kit.lm_batch(stride=3)).loss
        norm = tiny_gpt_kit.update(loss, model, optimizer)
        probe.log(loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/Vision-CAIR/MiniGPT-4/pull/263",
    cause="Warm-up reads the step counter of the current epoch, so the learning rate falls back at each new epoch.",
)
def warmup_restarts_every_epoch(attach, faulty):
    epochs, per_epoch, warmup, start, peak = 6, 10, 30, 1e-5, 5e-3
    model = tiny_gpt_kit.llama()
    optimizer = tiny_gpt_kit.adamw(model, peak)
    probe = attach(model, optimizer)
    for epoch in range(epochs):
        for inner in range(per_epoch):
            step = epoch * per_epoch + inner
            if step < warmup:
                lr = start + (peak - start) * (inner if faulty else step) / warmup
            else:
                lr = peak * (1 + math.cos(math.pi * step / (epochs * per_epoch))) / 2
            for group in optimizer.param_groups:
                group["lr"] = lr
            loss = model(**tiny_gpt_kit.lm_batch()).loss
            tiny_gpt_kit.update(loss, model, optimizer)
            probe.log(loss=loss.item(), lr=lr)


@report(
    "https://github.com/pytorch/examples/issues/1196",
    cause="Gradients are clipped while still multiplied by the loss scale, so unscaling leaves them vanishingly small.",
    named_by="clipped_before_unscale",
)
def clipping_before_unscaling(attach, faulty):
    model = tiny_gpt_kit.TinyGPT()
    optimizer = tiny_gpt_kit.adamw(model)
    scaler = torch.amp.GradScaler("cpu")
    probe = attach(model, optimizer)
    for _ in range(60):
        loss = tiny_gpt_kit.next_token_loss(model, tiny_gpt_kit.walks(16, 17))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        if not faulty:
            scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        probe.log(loss=loss.item())


@report(
    "https://github.com/meta-llama/llama-cookbook/issues/27",
    cause="A StepLR meant to decay once an epoch is stepped after every update, so the learning rate soon vanishes.",
    named_by="lr_collapse",
)
def epoch_schedule_stepped_every_update(attach, faulty):
    model = successors_kit.with_lora(successors_kit.pretrained_llama())
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=5e-3)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.85)
    loader = torch.utils.data.DataLoader(
        successors_kit.documents(384, dialect=1), batch_size=16, shuffle=True, collate_fn=successors_kit.collate
    )
    probe = attach(model, optimizer)
    for _ in range(3):
        for batch in loader:
            loss = model(**batch).loss
            successors_kit.update(model, optimizer, loss)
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
    shards = [successors_kit.token_batch(8) for _ in range(50)]
    held_out = successors_kit.token_batch(64)
    resumed_at = 45

    def cycle():
        yield from shards[resumed_at:]
        while True:
            yield from shards[resumed_at if faulty else 0 :]

    model = successors_kit.llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for ids in shards[:resumed_at]:  # the run before the interruption
        successors_kit.update(model, optimizer, model(input_ids=ids, labels=ids).loss)
    probe = attach(model, optimizer)
    for step, ids in zip(range(1, 71), cycle(), strict=False):
        loss = model(input_ids=ids, labels=ids).loss
        successors_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item())
        if step % 10 == 0:
            model.eval()
            with torch.no_grad():
                probe.log(val_loss=model(input_ids=held_out, labels=held_out).loss.item())
            model.train()


@report(
    "https://github.com/tenstorrent/tt-blacksmith/pull/711",
    cause="The LoRA trainer never clears the gradients, so each update uses the sum of all gradients so far.",
    named_by="grads_not_cleared",
)
def gradients_never_cleared(attach, faulty):
    model = successors_kit.with_lora(successors_kit.pretrained_llama())
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids = successors_kit.token_batch(dialect=1)
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        if not faulty:
            optimizer.zero_grad()
        probe.log(**{"train/loss": loss.item()})
