"""Maps the RL metric names that TRL, verl and hand-written loops log to their meanings. See docs/language_models.md."""

import math
from collections.abc import Mapping
from functools import lru_cache

# The first name of each meaning is the one to use in a hand-written loop.
MEANINGS = {
    "reward": ("reward", "reward_mean", "mean_reward", "objective/scores", "critic/score/mean", "critic/rewards/mean"),
    "reward_spread": ("reward_std",),
    "flat_groups": ("frac_reward_zero_std",),
    "advantage_spread": ("advantage_std", "advantages_std", "critic/advantages/max"),
    "entropy": ("entropy", "policy/entropy_avg", "actor/entropy", "actor/entropy_loss"),
    "kl": ("kl", "actor/kl_loss", "actor/reward_kl_penalty"),
    "sequence_kl": ("objective/kl",),
    "cut": ("completions/clipped_ratio", "response_length/clip_ratio"),
    "chosen": ("logps/chosen",),
    "rejected": ("logps/rejected",),
    "ratio": ("ratio", "ratio_mean", "val/ratio", "sampling/importance_sampling_ratio/mean"),
    "drift": ("approx_kl", "approxkl", "policy/approxkl_avg", "actor/ppo_kl"),
    "clipped": ("clipfrac", "clip_fraction", "clip_ratio/region_mean", "policy/clipfrac_avg", "actor/pg_clipfrac"),
    "sampler_gap": ("sampling/sampling_logp_difference/mean", "training/rollout_probs_diff_mean", "rollout_corr/kl"),
}
_BY_NAME = {name: meaning for meaning, names in MEANINGS.items() for name in names}


@lru_cache(1024)
def _meaning(name: str) -> str | None:
    """Return the key of `MEANINGS` for a logged name, ignoring case and a `train` prefix, or None if it is unknown."""
    return _BY_NAME.get(name.lower().removeprefix("train/").removeprefix("train_"))


def known_metrics(logged: Mapping[str, float]) -> dict[str, float]:
    """Return the finite logged values whose names are known RL metrics, keyed by their meaning in `MEANINGS`."""
    return {key: value for name, value in logged.items() if (key := _meaning(name)) and math.isfinite(value)}
