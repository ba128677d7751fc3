"""Supervised fine-tuning and pretraining."""

import copy
import math

import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    BartConfig,
    BartForConditionalGeneration,
    DataCollatorForLanguageModeling,
    Gemma2Config,
    Gemma2ForCausalLM,
    Trainer,
    TrainingArguments,
)
from transformers.loss.loss_utils import ForCausalLMLoss
from zoo_reports import report

from reports.language_3.parts import (
    BOS,
    EOS,
    IGNORE,
    LLAMA_SHAPE,
    SPECIAL_IDS,
    VOCAB,
    TinyGPT,
    adamw,
    documents,
    llama,
    lm_batch,
    lm_dataset,
    make_tokenizer,
    next_token_loss,
    padded,
    pretrained,
    run_trainer,
    update,
    walks,
)


@report(
    "https://github.com/huggingface/open-r1/pull/494",
    cause="The pad token is the end token, so the collator masks every real end token and stopping is never taught.",
    named_by="end_token_not_learnt",
)
def end_token_masked_as_padding(attach, faulty):
    tokenizer = make_tokenizer()
    if faulty:
        tokenizer.pad_token = tokenizer.eos_token
    run_trainer(
        attach,
        Trainer,
        TrainingArguments,
        {},
        model=llama(),
        processing_class=tokenizer,
        train_dataset=Dataset.from_dict({"input_ids": documents(800)}),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )


@report(
    "https://github.com/huggingface/transformers/pull/46898",
    cause="An encoder-decoder shifts its decoder inputs and then uses the causal loss, which shifts the labels again.",
    named_by="label_shift",
)
def seq2seq_labels_shifted_twice(attach, faulty):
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
            decoder_start_token_id=BOS,
            **SPECIAL_IDS,
        )
    )
    optimizer = adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(70):
        text = walks(16, 14)
        source, labels = text[:, :4], F.pad(text[:, 4:], (0, 1), value=EOS)
        logits = model(input_ids=source, decoder_input_ids=model.prepare_decoder_input_ids_from_labels(labels)).logits
        if faulty:
            loss = ForCausalLMLoss(logits, labels, VOCAB)
        else:
            loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        norm = update(loss, model, optimizer)
        probe.log(loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/agokrani/distillKitPlus/issues/5",
    cause="A custom distillation loss is a mean per micro-batch and nothing divides it by the accumulation steps.",
)
def distillation_loss_summed_over_accumulation(attach, faulty):
    teacher = pretrained(llama()).eval()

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
    run_trainer(
        attach,
        DistillationTrainer,
        TrainingArguments,
        settings,
        model=llama(num_hidden_layers=1),
        train_dataset=lm_dataset(),
    )


@report(
    "https://github.com/vllm-project/speculators/pull/668",
    cause="Weights are held in bfloat16, where updates to norm weights near one round away and they never move.",
    named_by="type_too_narrow",
)
def norm_weights_stuck_in_bfloat16(attach, faulty):
    model = llama().to(torch.bfloat16 if faulty else torch.float32)
    optimizer = adamw(model, 1e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(**lm_batch(8)).loss
        norm = update(loss, model, optimizer)
        probe.log(loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/feizc/Visual-LLaMA/issues/2",
    cause="Marker tokens are added to a frozen language model, so their fresh embeddings are never trained.",
    named_by="targets_frozen",
)
def added_tokens_left_frozen(attach, faulty):
    model = pretrained(llama())
    model.resize_token_embeddings(VOCAB + 2, mean_resizing=False)
    trained_whole = None if faulty else ["embed_tokens", "lm_head"]
    model = get_peft_model(
        model,
        LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], modules_to_save=trained_whole),
    )
    rows = [[BOS, VOCAB, *row[:4], VOCAB + 1, *row[4:], EOS] for row in walks(800, 10).tolist()]
    data = Dataset.from_dict({"input_ids": rows, "labels": rows})
    run_trainer(attach, Trainer, TrainingArguments, {}, model=model, train_dataset=data)


@report(
    "https://github.com/paiml/entrenar/issues/293",
    cause="The checkpoint holds the adapter weights but not the AdamW moments, so a resumed run restarts them at zero.",
)
def resume_without_optimizer_state(attach, faulty):
    model = get_peft_model(pretrained(llama()), LoraConfig(target_modules="all-linear", lora_alpha=16))
    earlier = adamw(model, 1e-2)
    for _ in range(12):
        update(model(**lm_batch(stride=3)).loss, model, earlier)
    saved_state = copy.deepcopy(earlier.state_dict())

    optimizer = adamw(model, 1e-2)
    if not faulty:
        optimizer.load_state_dict(saved_state)
    probe = attach(model, optimizer)
    for _ in range(50):
        loss = model(**lm_batch(stride=3)).loss
        norm = update(loss, model, optimizer)
        probe.log(loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/ServiceNow/Fast-LLM/issues/542",
    cause="A refactor lost the no-decay mark on norm weights and biases, so they landed in the weight-decayed group.",
)
def norm_weights_decayed(attach, faulty):
    model = TinyGPT()
    decayed, exempt = [], []
    for name, parameter in model.named_parameters():
        (exempt if "norm" in name and not faulty else decayed).append(parameter)
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": exempt, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW([group for group in groups if group["params"]], lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        loss = next_token_loss(model, walks(16, 17))
        norm = update(loss, model, optimizer)
        probe.log(loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/QwenLM/Qwen3-ASR/pull/212",
    cause="The prompt mask covers the first columns of a left-padded batch, so prompt tokens stay in the loss.",
)
def prompt_mask_ignores_left_padding(attach, faulty):
    prompt_length = 7

    def collate(examples):
        ids, mask = padded([example["input_ids"] for example in examples], side="left")
        place = torch.arange(ids.shape[1]).expand_as(ids) if faulty else mask.cumsum(1) - 1
        labels = ids.masked_fill((place < prompt_length) | (mask == 0), IGNORE)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels}

    prompts = walks(800, prompt_length - 1, noise=1.0).tolist()
    rows = [[BOS, *prompt, *answer[1:]] for prompt, answer in zip(prompts, documents(800, 3, 12), strict=False)]
    run_trainer(
        attach,
        Trainer,
        TrainingArguments,
        {},
        model=llama(),
        train_dataset=Dataset.from_dict({"input_ids": rows}),
        data_collator=collate,
    )


@report(
    "https://github.com/open-jarvis/OpenJarvis/pull/521",
    cause="Inputs padded to a fixed width are passed as labels unmasked, so most of the loss is predicting padding.",
    named_by="padding_in_loss",
)
def padding_counted_in_loss(attach, faulty):
    model = llama()
    optimizer = adamw(model)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids, mask = padded(documents(8, 4, 10), width=56, value=EOS)
        labels = ids if faulty else ids.masked_fill(mask == 0, IGNORE)
        loss = model(input_ids=ids, attention_mask=mask, labels=labels).loss
        update(loss, model, optimizer)
        probe.log(loss=loss.item())


@report(
    "https://github.com/huggingface/transformers/issues/31673",
    cause="Sliding-window layers multiply the additive causal mask by a band of zeros, which reveals future tokens.",
    named_by="audit_isolation",
)
def sliding_window_erases_causal_mask(attach, faulty):
    window = 32
    model = Gemma2ForCausalLM(
        Gemma2Config(
            **LLAMA_SHAPE,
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
    run_trainer(attach, Trainer, TrainingArguments, settings, model=model, train_dataset=lm_dataset(1280))


@report(
    "https://github.com/Vision-CAIR/MiniGPT-4/pull/263",
    cause="Warm-up reads the step counter of the current epoch, so the learning rate falls back at each new epoch.",
)
def warmup_restarts_every_epoch(attach, faulty):
    epochs, per_epoch, warmup, start, peak = 6, 10, 30, 1e-5, 5e-3
    model = llama()
    optimizer = adamw(model, peak)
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
            loss = model(**lm_batch()).loss
            update(loss, model, optimizer)
            probe.log(loss=loss.item(), lr=lr)


@report(
    "https://github.com/pytorch/examples/issues/1196",
    cause="Gradients are clipped while still multiplied by the loss scale, so unscaling leaves them vanishingly small.",
    named_by="clipped_before_unscale",
)
def clipping_before_unscaling(attach, faulty):
    model = TinyGPT()
    optimizer = adamw(model)
    scaler = torch.amp.GradScaler("cpu")
    probe = attach(model, optimizer)
    for _ in range(60):
        loss = next_token_loss(model, walks(16, 17))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        if not faulty:
            scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        probe.log(loss=loss.item())


@report(
    "https://github.com/huggingface/transformers/pull/36221",
    cause="A resized untied output head is not marked as initialised, so post_init replaces it with random weights.",
)
def resized_head_reinitialised(attach, faulty):
    model = pretrained(llama(tie_word_embeddings=False), steps=15)
    model.resize_token_embeddings(VOCAB + 8, mean_resizing=False)
    if faulty:  # what post_init did to the unmarked head
        torch.nn.init.normal_(model.lm_head.weight, std=model.config.initializer_range)
    run_trainer(attach, Trainer, TrainingArguments, {"learning_rate": 2e-3}, model=model, train_dataset=lm_dataset())


@report(
    "https://github.com/NVIDIA-NeMo/Automodel/pull/2213",
    cause="Materialising the model splits the tied embedding and head, and initialisation does not tie them again.",
)
def tie_lost_on_materialising(attach, faulty):
    with torch.device("meta"):
        model = TinyGPT()
        model.head.weight = model.tokens.weight
    model.to_empty(device="cpu")
    model.initialise()
    if not faulty:
        model.head.weight = model.tokens.weight
    optimizer = adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        loss = next_token_loss(model, walks(16, 17))
        norm = update(loss, model, optimizer)
        probe.log(loss=loss.item(), grad_norm=norm)
