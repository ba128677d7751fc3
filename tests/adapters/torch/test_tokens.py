"""The table `tokens` and its rules, on a transformers Llama."""

from types import SimpleNamespace

import pytest
import torch
from language import (
    BOS,
    EOS,
    PAD,
    UNK,
    VOCABULARY,
    batch,
    fit,
    llama,
    log_probabilities,
    tokenizer,
    warned,
    with_fused_loss,
    words,
)
from torch.nn import functional


def by_hand(model, given):
    logits = model(given["input_ids"], given["attention_mask"]).logits
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), given["labels"][:, 1:].flatten())


def masked_by_hand(model, given):
    scores = log_probabilities(model, given["input_ids"], attention_mask=given["attention_mask"])
    return -(scores * (given["labels"][:, 1:] >= 0)).sum() / 40


WAYS = {
    "loss": (llama, by_hand),
    "gradient": (llama, masked_by_hand),
    "argument": (lambda: with_fused_loss(llama()), lambda model, given: model(**given).loss),
}


@pytest.mark.parametrize("backend", ["host", "portable"])
@pytest.mark.parametrize("source", WAYS)
def test_the_counts_are_those_of_the_batch(out, monkeypatch, source, backend):
    monkeypatch.setenv("TRAINPROBE_BACKEND", backend)
    (make, loss_of), given = WAYS[source], []
    model = make()
    run = fit(out, model, lambda: loss_of(model, (given.append(batch()), given[-1])[1]))
    rows = run.tokens()
    assert rows.seen.tolist() == [own["attention_mask"].sum() for own in given]
    assert rows.counted.tolist() == [(own["labels"] >= 0).sum() for own in given]
    assert rows.padded.tolist() == [(own["attention_mask"][:, -1] == 0).sum() for own in given]
    same = {
        "source": source,
        "shift": 1,
        "sequences": 6,
        "ends_counted": 6,
        "prompted": 6,
        "padding_counted": 0,
        "cut": 0,
    }
    assert rows[list(same)].drop_duplicates().to_dict("records") == [same]
    assert warned(run) == []


def changed(change, **options):
    def make():
        given = batch(**options)
        return given | {"labels": change(given["input_ids"], given["labels"])}

    return make


def prompt_alone(ids, labels):
    return ids.masked_fill((labels >= 0) | (ids == PAD), -100)


def half_masked(ids, labels):
    return labels.index_fill(0, torch.tensor([0, 2, 4]), -100)


@pytest.mark.parametrize(
    ("make", "rule", "said", "sources"),
    [
        (changed(lambda ids, labels: ids), "padding_in_loss", "padding is in the loss", WAYS),
        (changed(lambda ids, labels: ids, pad=EOS), "padding_in_loss", "padding is in the loss", WAYS),
        (
            changed(lambda ids, labels: labels.masked_fill(ids == EOS, -100), pad=EOS),
            "end_token_not_learnt",
            "also the pad",
            WAYS,
        ),
        (lambda: batch(ending=()), "end_token_not_learnt", "none of 24 sequences ends", ["loss", "argument"]),
        (lambda: batch(opening=(BOS, BOS)), "start_token_doubled", "24 of 24 sequences", WAYS),
        (lambda: batch(length=9), "sequences_truncated", "truncated at 9 tokens", ["loss", "argument"]),
        (changed(half_masked), "answers_masked", "in 12 of 24 sequences", ["loss", "argument"]),
        (changed(prompt_alone), "answers_masked", "the prompt counts", ["loss", "argument"]),
        (changed(lambda ids, labels: torch.full_like(ids, -100)), "answers_masked", "24 of 24", ["argument"]),
        (changed(lambda ids, labels: labels.roll(-1, 1)), "label_shift", "shifted twice", ["loss", "argument"]),
        (changed(lambda ids, labels: labels.roll(1, 1)), "label_shift", "not shifted", ["loss", "argument"]),
    ],
)
def test_a_fault_is_named_whatever_shows_the_targets(tmp_path, make, rule, said, sources):
    for source in sources:
        model, loss_of = WAYS[source][0](), WAYS[source][1]
        found = fit(tmp_path / source, model, lambda: loss_of(model, make())).findings()  # noqa: B023
        assert (source, found.rule.tolist(), said in found.message[0]) == (source, [rule], True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: batch(pad=EOS),
        lambda: batch(on_left=True),
        lambda: batch(prompt=0),
        lambda: dict.fromkeys(["input_ids", "labels"], torch.randint(4, VOCABULARY, (6, 12))),
    ],
    ids=["padded with the end token", "padded in front", "no prompt", "plain text"],
)
def test_sound_batches_give_no_warning(out, make):
    model = llama()
    assert warned(fit(out, model, lambda: model(**make()).loss, 10)) == []


def test_labels_that_the_program_does_not_go_by_are_not_held_against_it(out):
    model = llama()

    def loss_of():
        given = batch()
        logits = model(**given | {"labels": given["input_ids"]}).logits
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), given["labels"][:, 1:].flatten())

    assert warned(fit(out, model, loss_of, 14)) == []


def test_padding_in_front_needs_its_mask(out):
    model = llama()
    run = fit(out, model, lambda: model(**batch(on_left=True) | {"attention_mask": None}).loss)
    assert warned(run) == ["padding_attended"]


@pytest.mark.parametrize(("has_mask", "severities"), [(True, ["warning"]), (False, [])])
def test_a_plain_mask_joins_packed_documents(out, has_mask, severities):
    def loss_of():
        ids = torch.tensor([[BOS, *words(4), EOS, BOS, *words(4), EOS] for _ in range(6)])
        positions, mask = torch.arange(12).remainder(6).expand(6, 12), torch.ones_like(ids) if has_mask else None
        return model(ids, mask, positions, labels=ids, use_cache=False).loss

    found = fit(out, model := llama(), loss_of).findings()
    assert found.severity[found.rule == "packed_documents_attend"].tolist() == severities


def test_the_programs_tokenizer_shows_unknown_tokens(out):
    held, model = tokenizer(), llama()
    run = fit(out, model, lambda: model(**batch(ending=(UNK, UNK, UNK, held.eos_token_id))).loss)
    assert (warned(run), set(run.tokens().unknown)) == (["unknown_tokens"], {18})


@pytest.mark.parametrize(("saved", "rules"), [(None, ["targets_frozen"]), (["lm_head"], [])])
def test_new_tokens_under_lora(out, saved, rules):
    from peft import LoraConfig, get_peft_model

    (base := llama()).resize_token_embeddings(VOCABULARY + 2)
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj", "v_proj"], modules_to_save=saved))
    assert warned(fit(out, model, lambda: model(**batch(ending=(VOCABULARY, EOS))).loss)) == rules


def test_a_compiled_model_shows_its_tokens_and_is_compiled_once(out):
    graphs = []
    model = torch.compile(llama(use_cache=False), backend=lambda graph, _: (graphs.append(graph), graph.forward)[1])
    ids = torch.tensor([[BOS, *words(3 + row), EOS, *[PAD] * (6 - row)] for row in range(6)])
    model(input_ids=ids, labels=ids).loss.backward()
    count = len(graphs)
    model.zero_grad()
    run = fit(out, model, lambda: model(input_ids=ids, labels=ids).loss + 0.0, 20)
    assert (warned(run), len(graphs)) == (["padding_in_loss"], count)


def test_sampling_and_scoring_are_no_validation(out):
    def loss_of():
        with torch.no_grad():
            ids = torch.tensor([[BOS, *words(2)] for _ in range(4)])
            for _ in range(3):
                ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
            log_probabilities(model, ids, use_cache=False)
        return (log_probabilities(model, ids) * torch.randn(4, 1)).mean()

    phases = fit(out, model := llama(), loss_of, 2).batches().phase.tolist()
    assert phases == [*["generation"] * 3, "reference", "training"] * 2


class Bigram(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Embedding(VOCABULARY, 16), torch.nn.Linear(16, VOCABULARY))
        self.config = SimpleNamespace(pad_token_id=PAD, vocab_size=VOCABULARY)

    def forward(self, input_ids, **masks):
        return super().forward(input_ids)

    def loss(self, ids, targets, **masks):
        return functional.cross_entropy(self(ids, **masks).flatten(0, 1), targets.flatten(), ignore_index=PAD)


@pytest.mark.parametrize("name", ["attention_mask", "key_padding_mask"])
def test_a_mask_of_another_form_may_hide_the_padding(out, name):
    model, ids = Bigram(), batch(on_left=True)["input_ids"]
    mask = (ids[:, :-1] != PAD)[:, None, None] if name == "attention_mask" else ids[:, :-1] == PAD
    assert warned(fit(out, model, lambda: model.loss(ids[:, :-1], ids[:, 1:], **{name: mask}))) == []


def test_sequences_may_be_the_columns(out):
    model, ids = Bigram(), batch()["input_ids"].T.contiguous()
    run = fit(out, model, lambda: model.loss(ids[:-1], ids[1:]))
    wanted = [6, len(ids) - 1, int((ids[1:] != PAD).sum()), 1]
    assert (run.tokens()[["sequences", "length", "counted", "shift"]].values.tolist(), warned(run)) == (
        [wanted] * 6,
        [],
    )


def test_no_property_of_the_programs_is_run(out):
    class OwnTokenizer:
        vocab_size = eos_id = property(lambda self: ran.append("setting"))
        __dict__ = property(lambda self: ran.append("attributes"))

    ran, model, ids, _tokenizer = [], Bigram(), batch()["input_ids"], OwnTokenizer()
    assert (len(fit(out, model, lambda: model.loss(ids[:, :-1], ids[:, 1:])).tokens()), ran) == (6, [])
