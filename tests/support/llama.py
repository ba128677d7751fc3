"""A transformers Llama of many tiny layers, whose steps show the host's work, and a count of a thread's calls."""

import contextlib
import sys

import torch


class TinyLlama:
    def __init__(self, layers=32, wrap=lambda model: model):
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.manual_seed(0)
        sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        self.model = wrap(LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes)))
        self.parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.parameters, 1e-4, fused=True)

    def step(self):
        tokens = torch.randint(64, (2, 8))
        self.optimizer.zero_grad()
        self.model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.optimizer.step()

    def lists(self):
        """Return the five lists of tensors that a step's rows describe."""
        moments = [[self.optimizer.state[p][key] for p in self.parameters] for key in ("exp_avg", "exp_avg_sq")]
        weights = [parameter.detach() for parameter in self.parameters]
        return weights, [parameter.grad for parameter in self.parameters], *moments, weights


@contextlib.contextmanager
def launches_as_one_call():
    """Triton's interpreter stands for the device, so what it does inside a launch is not the host's work."""
    from triton.runtime.interpreter import InterpretedFunction

    def run(*arguments, **options):
        watcher = sys.getprofile()
        sys.setprofile(None)
        try:
            return real(*arguments, **options)
        finally:
            sys.setprofile(watcher)

    real, InterpretedFunction.run = InterpretedFunction.run, run
    try:
        yield
    finally:
        InterpretedFunction.run = real


def calls_in(step, steps=3):
    """Return the fewest calls of Python and built-in functions that one of the steps makes in this thread."""
    counts = []

    def count(frame, event, _):
        counts[-1] += event in ("call", "c_call") and frame.f_code.co_filename != __file__

    for _ in range(steps):
        counts.append(0)
        sys.setprofile(count)
        try:
            step()
        finally:
            sys.setprofile(None)
    return min(counts)
