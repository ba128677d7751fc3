"""Public reports whose cause lay in DPO and its reference model."""

import copy

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel
from trl import DPOConfig, DPOTrainer
from zoo_reports import report

from reports.kits import actor_critic_kit, counting_kit, successors_kit, tiny_gpt_kit, walks_kit


@report(
    "https://github.com/OpenRLHF/OpenRLHF/issues/294",
    cause="Prompt lengths cover only the chosen half of the batch, so rejected rows keep their prompts in the loss.",
    named_by="prompt_mask_misplaced",
)
def rejected_prompts_not_masked(attach, faulty):
    policy = walks_kit.pretrained()
    reference = copy.deepcopy(policy).eval().requires_grad_(False)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-3)
    probe = attach(policy, optimizer)
    for _ in range(50):
        pairs = [walks_kit.preference_pair() for _ in range(8)]
        batch = walks_kit.pair_batch(pairs)
        lengths = [len(prompt) for prompt, _, _ in pairs] * (1 if faulty else 2)
        loss, metrics = walks_kit.dpo_loss(
            walks_kit.reply_logps(policy, batch, lengths), walks_kit.reply_logps(reference, batch, lengths)
        )
        walks_kit.update(policy, optimizer, loss)
        probe.log(**metrics)


@report(
    "https://github.com/huggingface/trl/issues/1962",
    cause="Precomputed reference scores are skipped by a wrong condition, so the live policy is its own reference.",
    named_by="constant_loss",
)
def precomputed_reference_ignored(attach, faulty):
    policy = walks_kit.pretrained()
    rpo_alpha = None
    prepared = []
    with torch.no_grad():
        for _ in range(50):
            pairs = [walks_kit.preference_pair() for _ in range(8)]
            batch, lengths = walks_kit.pair_batch(pairs), [len(prompt) for prompt, _, _ in pairs] * 2
            prepared.append((batch, lengths, walks_kit.reply_logps(policy, batch, lengths)))
    use_stored = rpo_alpha is not None if faulty else True
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-3)
    probe = attach(policy, optimizer)
    for batch, lengths, stored in prepared:
        policy_logps = walks_kit.reply_logps(policy, batch, lengths)
        with torch.no_grad():
            reference_logps = stored if use_stored else walks_kit.reply_logps(policy, batch, lengths)
        loss, metrics = walks_kit.dpo_loss(policy_logps, reference_logps)
        walks_kit.update(policy, optimizer, loss)
        probe.log(**metrics)


@report(
    "https://github.com/huggingface/trl/issues/1627",
    cause="DPO's beta is zero, which makes the loss a constant with no gradient.",
    named_by="constant_loss",
)
def dpo_beta_of_zero(attach, faulty):
    model = counting_kit.llama()
    parts = {
        "model": model,
        "ref_model": copy.deepcopy(model),
        "train_dataset": counting_kit.preference_dataset(),
        "processing_class": counting_kit.make_tokenizer(),
    }
    counting_kit.run_trainer(attach, parts, DPOTrainer, DPOConfig, beta=0.0 if faulty else 0.1, max_steps=40)


@report(
    "https://github.com/fw-ai/cookbook/pull/388",
    cause="The shifted log-probabilities are sliced one place late, so DPO never sees the first token of an answer.",
    named_by="prompt_mask_misplaced",
)
def dpo_skips_first_answer_token(attach, faulty):
    model = counting_kit.llama()
    reference = copy.deepcopy(model).eval().requires_grad_(False)
    optimizer = counting_kit.adamw(model)
    probe = attach(model, optimizer)
    answer_start = 4
    first_column = answer_start if faulty else answer_start - 1
    for _ in range(50):
        pairs = [counting_kit.preference_pair(answer_length=1) for _ in range(16)]
        chosen = [[counting_kit.BOS, *prompt, *good, counting_kit.EOS] for prompt, good, _ in pairs]
        rejected = [[counting_kit.BOS, *prompt, *bad, counting_kit.EOS] for prompt, _, bad in pairs]
        ids = torch.tensor(chosen + rejected)
        log_ratios = (counting_kit.token_logps(model, ids) - counting_kit.token_logps(reference, ids))[
            :, first_column:
        ].sum(1)
        good, bad = (0.1 * log_ratios).chunk(2)
        loss = -F.logsigmoid(good - bad).mean()
        counting_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), margin=(good - bad).mean().item(), accuracy=(good > bad).float().mean().item())


@report(
    "https://github.com/huggingface/trl/pull/1961",
    cause="Precomputed reference log-probabilities are skipped, so the live policy serves as its own reference.",
    named_by="copy_is_the_model",
)
def precomputed_reference_ignored_in_trl(attach, faulty):
    def skip_precomputed(trainer):
        if faulty:
            trainer.precompute_ref_logps = False
            trainer.ref_model = trainer.model

    model = tiny_gpt_kit.pretrained(tiny_gpt_kit.llama(), steps=8)
    settings = {
        "max_steps": 40,
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 8,
        "precompute_ref_log_probs": True,
    }
    tiny_gpt_kit.run_trainer(
        attach,
        DPOTrainer,
        DPOConfig,
        settings,
        skip_precomputed,
        model=model,
        ref_model=copy.deepcopy(model),
        train_dataset=tiny_gpt_kit.preference_dataset(320),
        processing_class=tiny_gpt_kit.make_tokenizer(),
    )


@report(
    "https://github.com/huggingface/trl/issues/1340",
    cause="The reference is the policy with adapters off, which is the base model and not the SFT model it began as.",
)
def reference_drops_sft_adapter(attach, faulty):
    policy = get_peft_model(
        tiny_gpt_kit.pretrained(tiny_gpt_kit.llama()), LoraConfig(target_modules="all-linear", lora_alpha=16)
    )
    tiny_gpt_kit.pretrained(policy, lambda: tiny_gpt_kit.lm_batch(stride=5))
    sft_model = copy.deepcopy(policy).requires_grad_(False)

    def reference_logps(ids):
        if not faulty:
            return tiny_gpt_kit.answer_logps(sft_model, ids)
        with policy.disable_adapter():
            return tiny_gpt_kit.answer_logps(policy, ids)

    optimizer = tiny_gpt_kit.adamw(policy, 2e-3)
    tiny_gpt_kit.ppo_rounds(
        attach(policy, optimizer), policy, optimizer, reference_logps, tiny_gpt_kit.high_word_share, kl_coef=0.02
    )


@report(
    "https://github.com/huggingface/trl/issues/2042",
    cause="Dropout stays on in the policy but not the reference, which adds noise to every log-probability ratio.",
    named_by="policy_mismatch",
)
def online_dpo_with_dropout(attach, faulty):
    policy = tiny_gpt_kit.pretrained(
        GPT2LMHeadModel(
            GPT2Config(
                vocab_size=tiny_gpt_kit.VOCAB,
                n_embd=32,
                n_layer=2,
                n_head=2,
                n_positions=32,
                **tiny_gpt_kit.SPECIAL_IDS,
            )
        ),
        steps=25,
    )
    reference = copy.deepcopy(policy).eval().requires_grad_(False)
    if not faulty:
        for module in policy.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
    optimizer = tiny_gpt_kit.adamw(policy, 1e-3)
    probe = attach(policy, optimizer)
    for _ in range(40):
        ids = tiny_gpt_kit.rollouts(policy.eval(), prompts=16, group=2)
        scores = tiny_gpt_kit.high_word_share(ids).view(-1, 2)
        log_ratio = (
            (tiny_gpt_kit.answer_logps(policy.train(), ids) - tiny_gpt_kit.answer_logps(reference, ids))
            .sum(1)
            .view(-1, 2)
        )
        chosen, rejected = (0.1 * log_ratio.gather(1, scores.argsort(1, descending=True))).unbind(1)
        loss = -F.logsigmoid(chosen - rejected).mean()
        tiny_gpt_kit.update(loss, policy, optimizer)
        probe.log(
            **{
                "loss": loss.item(),
                "objective/kl": log_ratio.mean().item(),
                "objective/scores": scores.mean().item(),
                "rewards/chosen": chosen.mean().item(),
                "rewards/rejected": rejected.mean().item(),
                "rewards/margins": (chosen - rejected).mean().item(),
                "rewards/accuracies": (chosen > rejected).float().mean().item(),
            }
        )


@report(
    "https://github.com/modelscope/ms-swift/pull/10167",
    cause="The configured loss type is never handed to the loss function, so an IPO run trains with sigmoid DPO.",
)
def configured_loss_type_ignored(attach, faulty):
    model = successors_kit.pretrained_llama(15)
    with successors_kit.settings(
        DPOConfig, loss_type=["ipo"], beta=0.5, learning_rate=1e-3, per_device_train_batch_size=8
    ) as args:
        trainer = DPOTrainer(
            model=model,
            ref_model=copy.deepcopy(model),
            args=args,
            train_dataset=successors_kit.preference_pairs(),
            processing_class=successors_kit.tokenizer(),
            callbacks=[attach.callback()],
        )
        if faulty:
            trainer.loss_types = ["sigmoid"]
        trainer.train()


@report(
    "https://github.com/YiyangZhou/POVID/issues/11",
    cause="With no separate reference model the reference log-probabilities come from the policy being trained, "
    "so the DPO loss never moves and nothing anchors the policy.",
    named_by="copy_is_the_model",
)
def policy_is_its_own_reference(attach, faulty):
    model = successors_kit.pretrained_llama(15)
    with successors_kit.settings(DPOConfig, learning_rate=1e-3, per_device_train_batch_size=8) as args:
        trainer = DPOTrainer(
            model=model,
            ref_model=copy.deepcopy(model),
            args=args,
            train_dataset=successors_kit.preference_pairs(),
            processing_class=successors_kit.tokenizer(),
            callbacks=[attach.callback()],
        )
        if faulty:
            trainer.ref_model = trainer.model
        trainer.train()


@report(
    "https://github.com/linkedin/Liger-Kernel/pull/387",
    cause="The fused DPO loss leaves out the reference model, so it optimises a reference-free objective.",
)
def dpo_without_its_reference(attach, faulty):
    model = actor_critic_kit.pretrained_llama()
    reference, optimizer = actor_critic_kit.frozen_copy(model), actor_critic_kit.adamw(model, 1e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        pair = actor_critic_kit.pair_batch(16)
        chosen, rejected = actor_critic_kit.pair_logps(model, pair)
        chosen_before, rejected_before = (0.0, 0.0) if faulty else actor_critic_kit.pair_logps(reference, pair)
        margins = 0.1 * ((chosen - chosen_before) - (rejected - rejected_before))
        loss = -F.logsigmoid(margins).mean()
        norm = actor_critic_kit.update(model, optimizer, loss)
        probe.log(
            loss=loss.item(),
            grad_norm=norm,
            **{
                "rewards/margins": margins.mean().item(),
                "rewards/accuracies": (margins > 0).float().mean().item(),
                "logps/chosen": chosen.mean().item(),
                "logps/rejected": rejected.mean().item(),
            },
        )


@report(
    "https://github.com/locuslab/open-unlearning/issues/30",
    cause="The DPO loss is computed and then overwritten, so only the likelihood of the preferred answer is trained.",
)
def dpo_loss_overwritten(attach, faulty):
    model = actor_critic_kit.pretrained_llama()
    oracle, optimizer = actor_critic_kit.frozen_copy(model), actor_critic_kit.adamw(model, 1e-3)
    probe = attach(model, optimizer)
    for _ in range(60):
        forget = actor_critic_kit.token_batch(16, 10)
        refusal = torch.cat(
            [forget[:, :4], torch.tensor([actor_critic_kit.sentence(6, dialect=1, after=9) for _ in forget])], dim=1
        )
        refusal_now, forget_now = actor_critic_kit.pair_logps(model, [refusal, forget])
        refusal_before, forget_before = actor_critic_kit.pair_logps(oracle, [refusal, forget])
        loss = -F.logsigmoid(0.1 * ((refusal_now - forget_now) - (refusal_before - forget_before))).mean()
        if faulty:
            loss = -refusal_now.mean()
        norm = actor_critic_kit.update(model, optimizer, loss)
        probe.log(loss=loss.item(), grad_norm=norm)
