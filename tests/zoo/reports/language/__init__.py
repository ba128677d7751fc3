"""Reports from language-model, RL, MoE and diffusion training."""
