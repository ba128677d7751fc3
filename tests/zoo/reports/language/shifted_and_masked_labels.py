"""Public reports whose cause lay in labels that are shifted or masked wrongly."""

import random

import torch
import torch.nn.functional as F
from datasets import Dataset
from transformers import (
    BartConfig,
    BartForConditionalGeneration,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)
from transformers.loss.loss_utils import ForCausalLMLoss
from trl import SFTConfig, SFTTrainer
from zoo_reports import report

from reports.kits import actor_critic_kit, counting_kit, successors_kit, tiny_gpt_kit, walks_kit


@report(
    "https://github.com/huggingface/transformers/pull/37830",
    cause="The model shifts logits and labels before a loss function that shifts again, so it predicts two ahead.",
    named_by="label_shift",
)
def labels_shifted_twice(attach, faulty):
    model = walks_kit.llama()
    library_loss = model.loss_function

    def loss_function(logits, labels, vocab_size, **options):
        if faulty:
            logits, labels = logits[:, :-1].reshape(-1, vocab_size), labels[:, 1:].reshape(-1)
        return library_loss(logits, labels, vocab_size, **options)

    model.loss_function = loss_function
    walks_kit.fit_language_model(attach, model, walks_kit.sentence_batch)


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

    walks_kit.run_trainer(
        attach, walks_kit.llama(), walks_kit.sentence_dataset(), kind=SmoothingTrainer, label_smoothing_factor=0.1
    )


@report(
    "https://github.com/huggingface/trl/issues/1191",
    cause="The response marker holds the pad token and is sought in labels where pads are masked, so all is masked.",
    named_by="labels_masked",
)
def response_marker_never_found(attach, faulty):
    marker = [walks_kit.EOS, walks_kit.ANSWER]
    padder = DataCollatorForLanguageModeling(walks_kit.make_tokenizer(pad_token="</s>"), mlm=False)
    rows = [
        [walks_kit.BOS, *walks_kit.phrase(3, 5), *marker, *walks_kit.phrase(4, 8), walks_kit.STOP, walks_kit.EOS]
        for _ in range(800)
    ]

    def completions_only(examples):
        batch = padder(examples)
        searched = batch["labels" if faulty else "input_ids"].tolist()
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, walks_kit.IGNORE)
        for labels, row in zip(batch["labels"], searched, strict=False):
            ends = [i + 2 for i in range(len(row)) if row[i : i + 2] == marker]
            labels[: ends[0] if ends else len(row)] = walks_kit.IGNORE
        return batch

    walks_kit.run_trainer(
        attach, walks_kit.llama(pad_token_id=walks_kit.EOS), Dataset.from_dict({"input_ids": rows}), completions_only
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

    model = counting_kit.llama()
    model.loss_function = loss_function
    counting_kit.run_trainer(
        attach, {"model": model, "train_dataset": counting_kit.token_dataset(), "data_collator": counting_kit.collate}
    )


@report(
    "https://github.com/huggingface/transformers/pull/46898",
    cause="An encoder-decoder shifts its decoder inputs and then uses the causal loss, which shifts the labels again.",
    named_by="label_shift",
)
def seq2seq_labels_shifted_twice(attach, faulty):
    model = BartForConditionalGeneration(
        BartConfig(
            vocab_size=tiny_gpt_kit.VOCAB,
            d_model=32,
            encoder_layers=1,
            decoder_layers=1,
            encoder_attention_heads=2,
            decoder_attention_heads=2,
            encoder_ffn_dim=64,
            decoder_ffn_dim=64,
            max_position_embeddings=32,
            decoder_start_token_id=tiny_gpt_kit.BOS,
            **tiny_gpt_kit.SPECIAL_IDS,
        )
    )
    optimizer = tiny_gpt_kit.adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(70):
        text = tiny_gpt_kit.walks(16, 14)
        source, labels = text[:, :4], F.pad(text[:, 4:], (0, 1), value=tiny_gpt_kit.EOS)
        logits = model(input_ids=source, decoder_input_ids=model.prepare_decoder_input_ids_from_labels(labels)).logits
        if faulty:
            loss = ForCausalLMLoss(logits, labels, tiny_gpt_kit.VOCAB)
        else:
            loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        norm = tiny_gpt_kit.update(loss, model, optimizer)
        probe.log(loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/NVIDIA-NeMo/Speech/pull/6409",
    cause="The loss mask starts one position late, so the first token of every answer is never trained.",
)
def answer_mask_starts_late(attach, faulty):
    model = successors_kit.llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        questions = [successors_kit.sentence(5) for _ in range(16)]
        ids = torch.tensor(
            [
                [
                    successors_kit.BOS,
                    *words,
                    successors_kit.SEP,
                    *successors_kit.sentence(5, after=words[-1]),
                    successors_kit.EOS,
                ]
                for words in questions
            ]
        )
        answer_start = 7
        targets = ids[:, 1:].clone()
        targets[:, : answer_start if faulty else answer_start - 1] = successors_kit.IGNORE
        loss = successors_kit.token_loss(model(input_ids=ids[:, :-1]).logits, targets)
        norm = successors_kit.update(model, optimizer, loss)
        probe.log(reduced_train_loss=loss.item(), grad_norm=norm)


@report(
    "https://github.com/NVIDIA/Megatron-LM/pull/5682",
    cause="The packing code does not shift the labels, so each position is trained to repeat its own input token.",
    named_by="label_shift",
)
def packed_labels_not_shifted(attach, faulty):
    model = successors_kit.pretrained_llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        rows = [successors_kit.document(dialect=1) for _ in range(8)]
        ids = torch.tensor([[token for row in rows for token in row]])
        positions = torch.tensor([[place for row in rows for place in range(len(row))]])
        labels = torch.tensor(
            [[token for row in rows for token in (row if faulty else [*row[1:], successors_kit.IGNORE])]]
        )
        loss = successors_kit.token_loss(model(input_ids=ids, position_ids=positions, use_cache=False).logits, labels)
        norm = successors_kit.update(model, optimizer, loss)
        probe.log(**{"train/loss": loss.item(), "train/grad_norm": norm})


@report(
    "https://github.com/modelscope/ms-swift/pull/10186",
    cause="A sparse mask of supervised positions is turned into a count that the model reads as a suffix length, "
    "so the targets of earlier turns are paired with logits of later positions.",
)
def kept_logits_taken_as_suffix(attach, faulty):
    class SlicingTrainer(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            targets = F.pad(inputs["labels"][:, 1:], (0, 1), value=successors_kit.IGNORE)
            keep = targets[0] != successors_kit.IGNORE
            keep[-1] = True
            wanted = int(keep.sum()) if faulty else keep.nonzero().flatten()
            logits = model(input_ids=inputs["input_ids"], logits_to_keep=wanted).logits
            return successors_kit.token_loss(logits, targets[:, keep])

    def chat():
        ids, labels = [successors_kit.BOS], [successors_kit.IGNORE]
        for _ in range(4):
            question, answer = (
                [*successors_kit.sentence(5), successors_kit.SEP],
                [*successors_kit.sentence(12), successors_kit.EOS],
            )
            ids += question + answer
            labels += [successors_kit.IGNORE] * len(question) + answer
        return {"input_ids": ids, "labels": labels}

    chats = Dataset.from_list([chat() for _ in range(80)])
    with successors_kit.settings(TrainingArguments, per_device_train_batch_size=1, max_steps=80) as args:
        SlicingTrainer(
            model=successors_kit.llama(), args=args, train_dataset=chats, callbacks=[attach.callback()]
        ).train()


@report(
    "https://github.com/allenai/open-instruct/pull/1549",
    cause="Labels that the data path has already shifted are shifted again by the model's loss, "
    "so it learns to predict two tokens ahead.",
    named_by="label_shift",
)
def labels_shifted_twice_in_open_instruct(attach, faulty):
    def shifting_collator(rows):
        batch = successors_kit.collate(rows)
        shifted = F.pad(batch["labels"][:, 1:], (0, 1), value=successors_kit.IGNORE)
        batch["labels" if faulty else "shift_labels"] = shifted
        return batch

    with successors_kit.settings(TrainingArguments) as args:
        Trainer(
            model=successors_kit.pretrained_llama(),
            args=args,
            train_dataset=successors_kit.documents(),
            data_collator=shifting_collator,
            callbacks=[attach.callback()],
        ).train()


@report(
    "https://github.com/ayaka14732/bart-base-jax/pull/6",
    cause="The decoder input and the labels are aligned wrongly, so the model only learns to copy its input.",
    named_by="label_shift",
)
def decoder_input_equals_labels(attach, faulty):
    model = BartForConditionalGeneration(
        BartConfig(
            vocab_size=actor_critic_kit.VOCAB,
            d_model=32,
            encoder_layers=1,
            decoder_layers=1,
            encoder_attention_heads=2,
            decoder_attention_heads=2,
            encoder_ffn_dim=64,
            decoder_ffn_dim=64,
            max_position_embeddings=32,
            **actor_critic_kit.SPECIAL_IDS,
        )
    )
    optimizer = actor_critic_kit.adamw(model, 5e-3)
    probe = attach(model, optimizer)
    for _ in range(80):
        labels = actor_critic_kit.token_batch()
        source = labels.masked_fill(torch.rand(labels.shape) < 0.3, actor_critic_kit.UNK)
        destination = labels if faulty else F.pad(labels[:, :-1], (1, 0), value=actor_critic_kit.EOS)
        loss = actor_critic_kit.token_loss(model(input_ids=source, decoder_input_ids=destination).logits, labels)
        actor_critic_kit.update(model, optimizer, loss)
        probe.log(train_loss=loss.item())


@report(
    "https://github.com/huggingface/trl/pull/6025",
    cause="Examples are checked for answer tokens before the collator truncates them, so those with long prompts "
    "stay in the data with every label masked.",
    named_by="answers_masked",
)
def answers_lost_to_late_truncation(attach, faulty):
    limit, rows = 20, []
    for _ in range(1200):
        prompt = [
            actor_critic_kit.BOS,
            *actor_critic_kit.sentence(random.randint(20, 30) if random.random() < 0.7 else random.randint(3, 10)),
        ]
        answer = [*actor_critic_kit.sentence(6, after=prompt[-1]), actor_critic_kit.EOS]
        rows.append(
            {
                "input_ids": [*prompt, actor_critic_kit.SEP, *answer],
                "labels": [actor_critic_kit.IGNORE] * (len(prompt) + 1) + answer,
            }
        )
    rows = [row for row in rows if set(row["labels"] if faulty else row["labels"][:limit]) != {actor_critic_kit.IGNORE}]

    def truncating(batch):
        inputs = actor_critic_kit.collate([{"input_ids": row["input_ids"][:limit]} for row in batch])
        return {
            **inputs,
            "labels": actor_critic_kit.padded([row["labels"][:limit] for row in batch], actor_critic_kit.IGNORE),
        }

    with actor_critic_kit.settings(
        SFTConfig, per_device_train_batch_size=8, dataset_kwargs={"skip_prepare_dataset": True}
    ) as args:
        SFTTrainer(
            model=actor_critic_kit.llama(),
            args=args,
            train_dataset=Dataset.from_list(rows),
            data_collator=truncating,
            processing_class=actor_critic_kit.tokenizer(),
            callbacks=[attach.callback()],
        ).train()
