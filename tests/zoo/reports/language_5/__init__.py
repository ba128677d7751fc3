"""Thirty reports from language-model, RL, MoE and diffusion training, written without a look at the rules."""
