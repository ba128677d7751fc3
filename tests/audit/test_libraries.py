"""The audit on transformers' and TRL's models, as their trainers call them."""

import pytest
import torch
from audited import assert_passes, the_finding, train
from language import SIZES, VOCABULARY, batch, llama, tokenizer, words

import trainprobe
from trainprobe.adapters.transformers import ProbeCallback

COMMON = {"report_to": "none", "save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "output_dir": "trainer"}
COMMON |= {"max_steps": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "learning_rate": 1e-3}


def text(count):
    return " ".join(f"w{word}" for word in words(count)) + " "


def under_trl(out, name, bf16, with_lora):
    import peft
    import trl
    from datasets import Dataset

    row, options, more = {
        "SFT": (lambda n: {"prompt": text(3), "completion": text(n)}, {}, {}),
        "DPO": (lambda n: {"prompt": text(3), "chosen": text(n), "rejected": text(3)}, {}, {}),
        "GRPO": (
            lambda n: {"prompt": text(n)},
            {"num_generations": 4, "max_completion_length": 6, "temperature": 0.7},
            {"reward_funcs": lambda completion_ids, **_: [sum(ids) / 100 for ids in completion_ids]},
        ),
    }[name]
    torch.manual_seed(0)
    model, data = llama(2), Dataset.from_list([row(2 + index % 5) for index in range(40)])
    more |= {"peft_config": peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1)} if with_lora else {}
    more |= {"ref_model": llama(2)} if name == "DPO" and not with_lora else {}
    config = getattr(trl, f"{name}Config")(**COMMON, **options, bf16=bf16)
    trainer = getattr(trl, f"{name}Trainer")(
        model, args=config, train_dataset=data, processing_class=tokenizer(), **more
    )
    if out is not None:
        trainer.add_callback(ProbeCallback(out=out, audit=True, strict=True, rules=False))
    trainer.train()
    return list(trainer.model.parameters())


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
@pytest.mark.parametrize(
    ("bf16", "with_lora"),
    [(True, True), pytest.param(False, False, marks=pytest.mark.slow)],
    ids=["bf16 LoRA", "float32"],
)
def test_the_trainers_of_trl_pass_with_the_same_bits(out, name, bf16, with_lora):
    audited, plain = (under_trl(folder, name, bf16, with_lora) for folder in (out, None))
    assert all(map(torch.equal, audited, plain))
    run = trainprobe.load(out)
    assert_passes(run, "again", "slope", "isolation", "splitting", "generation", "update", *["precision"] * bf16)
    passed = set(run.audits(parts=True).query("outcome == 'passed'").part)
    assert {"A causal model does not see the future", "Padding changes no result"} <= passed
    assert ("Rollouts come from the policy that is trained" in passed) == (name == "GRPO")


def with_labels(model):
    model(input_ids=(ids := torch.randint(4, VOCABULARY, (4, 16))), labels=ids).loss.backward()


def test_a_llama_that_sees_the_future(out):
    def passes(model):
        ids = torch.randint(4, VOCABULARY, (4, 16))
        model(input_ids=ids, attention_mask=torch.zeros(4, 1, 16, 16), labels=ids).loss.backward()

    assert the_finding(train(out, llama(2), passes, steps=1), "isolation")["name"] == "model.layers.0.self_attn"


def test_a_cache_whose_tokens_lose_their_positions(out):
    def from_zero(module, args, kwargs):
        return args, kwargs | {"position_ids": kwargs["position_ids"] - kwargs["position_ids"][:, :1]}

    model = llama(2)
    model.model.rotary_emb.register_forward_pre_hook(from_zero, with_kwargs=True)
    assert the_finding(train(out, model, with_labels, steps=1), "generation")["name"] == "model.rotary_emb"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["Mixtral", "GPT2", "Bert", "T5", "SwitchTransformers"])
def test_other_families_pass(out, family, dtype):
    import transformers

    small = {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    small |= {"decoder_start_token_id": 0}
    switch = {"num_experts": 2, "expert_capacity": 4, "num_decoder_layers": 2}
    head, sizes = {
        "Mixtral": (
            "ForCausalLM",
            SIZES | {"num_hidden_layers": 2, "num_local_experts": 4, "output_router_logits": True},
        ),
        "GPT2": ("LMHeadModel", {"vocab_size": VOCABULARY, "n_embd": 16, "n_layer": 2, "n_head": 2}),
        "Bert": ("ForMaskedLM", SIZES | {"num_hidden_layers": 2}),
        "T5": ("ForConditionalGeneration", small),
        "SwitchTransformers": ("ForConditionalGeneration", small | switch | {"num_sparse_encoder_layers": 1}),
    }[family]
    torch.manual_seed(0)
    model = getattr(transformers, family + head)(getattr(transformers, f"{family}Config")(**sizes)).to(dtype)
    run = train(out, model, lambda model: model(**batch()).loss.backward(), steps=1)
    assert_passes(run, "again", "isolation")
