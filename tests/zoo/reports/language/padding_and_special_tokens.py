"""Public reports whose cause lay in padding, special tokens and templates."""

import random

import torch
from datasets import Dataset
from transformers import (
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)
from trl import SFTConfig, SFTTrainer
from zoo_reports import report

from reports.kits import actor_critic_kit, counting_kit, successors_kit, tiny_gpt_kit, walks_kit


@report(
    "https://github.com/mlabonne/llm-course/issues/33",
    cause="The end token doubles as the pad token, so the collator masks it and the model never learns to stop.",
    named_by="end_token_not_learnt",
)
def end_token_masked_as_padding(attach, faulty):
    tokenizer = walks_kit.make_tokenizer(pad_token="</s>" if faulty else "<pad>")
    model = walks_kit.llama(pad_token_id=tokenizer.pad_token_id)
    walks_kit.run_trainer(
        attach, model, walks_kit.sentence_dataset(), DataCollatorForLanguageModeling(tokenizer, mlm=False)
    )


@report(
    "https://github.com/ludwig-ai/ludwig/pull/3945",
    cause="Targets are closed with the pad token instead of the end token, so the model never learns to stop.",
    named_by="end_token_not_learnt",
)
def targets_closed_with_pad_token(attach, faulty):
    closing = walks_kit.PAD if faulty else walks_kit.EOS

    def next_batch():
        prompts = [[walks_kit.BOS, *walks_kit.phrase(3, 5), walks_kit.ANSWER] for _ in range(16)]
        batch = walks_kit.collate([[*prompt, *walks_kit.phrase(4, 8), walks_kit.STOP, closing] for prompt in prompts])
        for labels, prompt in zip(batch["labels"], prompts, strict=False):
            labels[: len(prompt)] = walks_kit.IGNORE
        return batch

    walks_kit.fit_language_model(attach, walks_kit.llama(), next_batch)


@report(
    "https://github.com/OpenRLHF/OpenRLHF/issues/393",
    cause="Text rendered by the chat template is tokenized with special tokens on, so each row has two start tokens.",
    named_by="start_token_doubled",
)
def start_token_added_twice(attach, faulty):
    tokenizer = walks_kit.make_tokenizer(adds_bos=True)
    tokenizer.chat_template = (
        "{{ bos_token }} {{ messages[0]['content'] }} answer {{ messages[1]['content'] }} . {{ eos_token }}"
    )

    def encode():
        chat = [
            {"role": "user", "content": walks_kit.spell(walks_kit.phrase(3, 5))},
            {"role": "assistant", "content": walks_kit.spell(walks_kit.phrase(4, 8))},
        ]
        text = tokenizer.apply_chat_template(chat, tokenize=False)
        return tokenizer(text, add_special_tokens=faulty)["input_ids"]

    dataset = Dataset.from_dict({"input_ids": [encode() for _ in range(800)]})
    with walks_kit.arguments(SFTConfig) as args:
        SFTTrainer(
            model=walks_kit.llama(),
            args=args,
            train_dataset=dataset,
            processing_class=tokenizer,
            callbacks=[attach.callback()],
        ).train()


@report(
    "https://github.com/huggingface/transformers/issues/23530",
    cause="The pad token is set to the end token, so the collator masks every real end token out of the labels.",
    named_by="end_token_not_learnt",
)
def end_token_masked_as_padding_in_transformers(attach, faulty):
    tokenizer = counting_kit.make_tokenizer()
    if faulty:
        tokenizer.pad_token = tokenizer.eos_token
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    counting_kit.run_trainer(
        attach,
        {
            "model": counting_kit.llama(),
            "train_dataset": counting_kit.token_dataset(),
            "data_collator": collator,
            "processing_class": tokenizer,
        },
    )


@report(
    "https://github.com/huggingface/trl/pull/3328",
    cause="The chat template writes the start token and the tokenizer adds another, so every example starts with two.",
    named_by="start_token_doubled",
)
def start_token_added_twice_in_trl(attach, faulty):
    tokenizer = counting_kit.make_tokenizer()
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %} {{ m.content }} {{ eos_token }}{% endfor %}"

    def example():
        words = counting_kit.counting(counting_kit.pick(8, 14))
        turns = [
            {"role": "user", "content": counting_kit.as_text(words[:4])},
            {"role": "assistant", "content": counting_kit.as_text(words[4:])},
        ]
        text = tokenizer.apply_chat_template(turns, tokenize=False)
        return {"input_ids": tokenizer(text, add_special_tokens=faulty)["input_ids"]}

    data = Dataset.from_list([example() for _ in range(400)])
    counting_kit.run_trainer(
        attach,
        {"model": counting_kit.llama(), "train_dataset": data, "processing_class": tokenizer},
        SFTTrainer,
        SFTConfig,
    )


@report(
    "https://github.com/huggingface/open-r1/pull/494",
    cause="The pad token is the end token, so the collator masks every real end token and stopping is never taught.",
    named_by="end_token_not_learnt",
)
def end_token_masked_as_padding_in_open_r1(attach, faulty):
    tokenizer = tiny_gpt_kit.make_tokenizer()
    if faulty:
        tokenizer.pad_token = tokenizer.eos_token
    tiny_gpt_kit.run_trainer(
        attach,
        Trainer,
        TrainingArguments,
        {},
        model=tiny_gpt_kit.llama(),
        processing_class=tokenizer,
        train_dataset=Dataset.from_dict({"input_ids": tiny_gpt_kit.documents(800)}),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )


@report(
    "https://github.com/QwenLM/Qwen3-ASR/pull/212",
    cause="The prompt mask covers the first columns of a left-padded batch, so prompt tokens stay in the loss.",
)
def prompt_mask_ignores_left_padding(attach, faulty):
    prompt_length = 7

    def collate(examples):
        ids, mask = tiny_gpt_kit.padded([example["input_ids"] for example in examples], side="left")
        place = torch.arange(ids.shape[1]).expand_as(ids) if faulty else mask.cumsum(1) - 1
        labels = ids.masked_fill((place < prompt_length) | (mask == 0), tiny_gpt_kit.IGNORE)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels}

    prompts = tiny_gpt_kit.walks(800, prompt_length - 1, noise=1.0).tolist()
    rows = [
        [tiny_gpt_kit.BOS, *prompt, *answer[1:]]
        for prompt, answer in zip(prompts, tiny_gpt_kit.documents(800, 3, 12), strict=False)
    ]
    tiny_gpt_kit.run_trainer(
        attach,
        Trainer,
        TrainingArguments,
        {},
        model=tiny_gpt_kit.llama(),
        train_dataset=Dataset.from_dict({"input_ids": rows}),
        data_collator=collate,
    )


@report(
    "https://github.com/open-jarvis/OpenJarvis/pull/521",
    cause="Inputs padded to a fixed width are passed as labels unmasked, so most of the loss is predicting padding.",
    named_by="padding_in_loss",
)
def padding_counted_in_loss(attach, faulty):
    model = tiny_gpt_kit.llama()
    optimizer = tiny_gpt_kit.adamw(model)
    probe = attach(model, optimizer)
    for _ in range(60):
        ids, mask = tiny_gpt_kit.padded(tiny_gpt_kit.documents(8, 4, 10), width=56, value=tiny_gpt_kit.EOS)
        labels = ids if faulty else ids.masked_fill(mask == 0, tiny_gpt_kit.IGNORE)
        loss = model(input_ids=ids, attention_mask=mask, labels=labels).loss
        tiny_gpt_kit.update(loss, model, optimizer)
        probe.log(loss=loss.item())


@report(
    "https://github.com/ml-explore/mlx-examples/issues/1095",
    cause="Text that the chat template has already opened with BOS is encoded with special tokens again, "
    "so every example starts with two BOS tokens.",
    named_by="start_token_doubled",
)
def template_and_tokenizer_both_add_bos(attach, faulty):
    words = successors_kit.tokenizer(add_bos=True)
    rendered = [
        successors_kit.text(
            [
                successors_kit.BOS,
                *successors_kit.sentence(4, 1),
                successors_kit.SEP,
                *successors_kit.sentence(8, 1),
                successors_kit.EOS,
            ]
        )
        for _ in range(800)
    ]
    data = Dataset.from_dict({"input_ids": words(rendered, add_special_tokens=faulty)["input_ids"]})
    with successors_kit.settings(SFTConfig) as args:
        SFTTrainer(
            model=successors_kit.with_lora(successors_kit.pretrained_llama()),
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
    words = successors_kit.tokenizer()
    data = dict(
        words(
            [successors_kit.text(successors_kit.document(4, 24)) for _ in range(800)],
            padding="max_length",
            max_length=32,
        )
    )
    data["labels"] = [
        [token if real or faulty else successors_kit.IGNORE for token, real in zip(ids, mask, strict=False)]
        for ids, mask in zip(data["input_ids"], data["attention_mask"], strict=False)
    ]
    with successors_kit.settings(TrainingArguments) as args:
        Trainer(
            model=successors_kit.llama(),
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
    words = successors_kit.tokenizer(pad_token="<eos>" if faulty else "<pad>")
    with successors_kit.settings(TrainingArguments) as args:
        Trainer(
            model=successors_kit.llama(pad_token_id=words.pad_token_id),
            args=args,
            train_dataset=successors_kit.documents(),
            processing_class=words,
            data_collator=DataCollatorForLanguageModeling(words, mlm=False),
            callbacks=[attach.callback()],
        ).train()


@report(
    "https://github.com/dvgodoy/FineTuningLLMs/issues/5",
    cause="The trainer joins prompt and completion without the chat template, so the training text has no role or "
    "end tokens and the model never learns to stop.",
    named_by="end_token_not_learnt",
)
def chat_template_not_applied(attach, faulty):
    words, rows = actor_critic_kit.tokenizer(), []
    words.chat_template = (
        "{% for turn in messages %}{{ '<bos>' if turn.role == 'user' else '<sep>' }} {{ turn.content }} <eos> "
        "{% endfor %}"
    )
    for _ in range(400):
        question = actor_critic_kit.sentence(random.randint(3, 7))
        prompt, completion = (
            actor_critic_kit.text(question),
            actor_critic_kit.text(actor_critic_kit.sentence(random.randint(3, 7), dialect=1, after=question[-1])),
        )
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        written = f"{prompt} {completion}" if faulty else words.apply_chat_template(turns, tokenize=False)
        rows.append({"input_ids": words(written)["input_ids"]})
    with actor_critic_kit.settings(SFTConfig, learning_rate=1e-2) as args:
        SFTTrainer(
            model=actor_critic_kit.with_lora(actor_critic_kit.pretrained_llama()),
            args=args,
            train_dataset=Dataset.from_list(rows),
            processing_class=words,
            callbacks=[attach.callback()],
        ).train()
