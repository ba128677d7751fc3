"""`make bench DEVICE=cuda`: what the default probe adds to a step of ordinary models. Times are wall times.

On a CPU the models are cut down, which shows only that the benchmark works.
"""

import contextlib
import statistics
import tempfile
import time
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from monitors import msprobe
from torch import nn
from torch.nn import functional as F

import trainprobe
from trainprobe.adapters.common.adapter import adapter_named
from trainprobe.core.source import Sampling

ROUNDS, SPAN_S = 3, 0.7


def _language(is_real, family, tokens, dtype=torch.float32, **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(family, use_cache=False, **sizes)
    if not is_real:
        config.num_hidden_layers, config.vocab_size, tokens = 1, 256, (1, 8)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    batch = torch.randint(config.vocab_size, tokens)
    return model, lambda wrapped: wrapped(batch, labels=batch).loss


def _llama(is_real, width, layers, inner, tokens, dtype=torch.float32):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": inner, "vocab_size": 128_256}
    sizes |= {} if is_real else {"hidden_size": 64, "intermediate_size": 64}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
    return _language(is_real, "llama", tokens, dtype, **sizes, **heads)


def _classifier(model, inputs, classes):
    labels = torch.randint(classes, (len(inputs),))
    return model, lambda wrapped: F.cross_entropy(wrapped(inputs), labels)


def mlp(is_real):
    model = nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 10))
    return _classifier(model, torch.randn(4096 if is_real else 8, 256), 10)


def bert(is_real):
    from transformers import BertConfig, BertForSequenceClassification

    tokens, labels = torch.randint(30_000, (32, 128 if is_real else 2)), torch.randint(2, (32,))
    model = BertForSequenceClassification(BertConfig(num_hidden_layers=12 if is_real else 1))
    return model, lambda wrapped: wrapped(tokens, labels=labels).loss


def resnet50(is_real):
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(num_labels=1000, depths=[3, 4, 6, 3] if is_real else [1] * 4)
    model = ResNetForImageClassification(config).to(memory_format=torch.channels_last)
    images = torch.randn((128, 3, 224, 224) if is_real else (2, 3, 32, 32)).to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (len(images),))
    return model, lambda wrapped: wrapped(images, labels=labels).loss


def gpt2(is_real):
    return _language(is_real, "gpt2", (16, 1024), vocab_size=50_304)


def gpt2_compiled(is_real):
    model, loss = gpt2(is_real)
    for block in model.transformer.h:
        block.compile(backend="inductor" if is_real else "eager")
    return model, loss


def llama_1b(is_real):
    return _llama(is_real, 2048, 16, 8192, (4, 2048))


def lora_8b(is_real):
    import peft

    model, loss = _llama(is_real, 4096, 32, 14_336, (2, 1024), torch.bfloat16)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")), loss


class Training:
    def __init__(self, device, name):
        torch.manual_seed(0)
        with device:
            self.model, self._loss = globals()[name](device.type != "cpu")
        self.parameters = [parameter for parameter in self.model.train().parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.parameters, 1e-5, fused=True)
        self.device, self.module = device, torch.get_device_module(device)

    def step(self):
        self.optimizer.zero_grad()
        with torch.autocast(self.device.type, torch.bfloat16):
            loss = self._loss(self.model)
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.optimizer.step()
        return loss

    def seconds(self, work, times):
        self.module.synchronize()
        start = time.perf_counter()
        for _ in range(times):
            work()
        self.module.synchronize()
        return (time.perf_counter() - start) / times

    def waits(self):
        """Return how often CUDA sees the host wait for it in a step."""
        with warnings.catch_warnings(record=True) as seen, contextlib.ExitStack() as undo:
            warnings.simplefilter("always")
            if self.device.type == "cuda":
                torch.cuda.set_sync_debug_mode("warn")
                undo.callback(torch.cuda.set_sync_debug_mode, "default")
            self.step()
        return sum("synchroniz" in str(warning.message) for warning in seen)

    def figures(self):
        """Return the seconds of a step, the same with `loss.item()`, its waits, and the peak of device memory."""
        self.seconds(self.step, 8 if self.device.type != "cpu" else 1)
        times = max(2, min(300, int(SPAN_S / self.seconds(self.step, 1))))
        getattr(self.module, "reset_peak_memory_stats", bool)()
        seconds = [self.seconds(work, times) for work in (self.step, lambda: self.step().item())]
        return *seconds, self.waits(), getattr(self.module, "max_memory_allocated", int)()


def _reading_over_the_floor(work):
    """The statistics of the five lists, over one sum of as many bytes."""
    (hooks,) = adapter_named("torch").follow(work.model, work.optimizer, False)
    rows = ((p, p.grad, state["exp_avg"], state["exp_avg_sq"], p) for p, state in work.optimizer.state.items())
    lists = [hooks.source.reader.locate(tensors) for tensors in zip(*rows, strict=True)]
    size = sum(tensor.nbytes for found in lists for tensor in found.tensors)
    flat = torch.ones(min(size, 4 << 30) // 4, device=work.device)

    def read():
        return [found.plan.read(found.tensors, found.addresses, 1.0, True, Sampling.NONE) for found in lists]

    read(), flat.sum()
    return work.seconds(read, 10) / (work.seconds(flat.sum, 10) * size / flat.nbytes)


def on_a_device(device, name):
    work, pairs = Training(torch.device(device), name), []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(ROUNDS):
            bare = work.figures()
            with trainprobe.attach(work.model, work.optimizer, out=Path(folder, "run"), strict=True):
                pairs.append((bare, work.figures()))
        bare = [statistics.median(without[column] for without, _ in pairs) for column in range(4)]
        added = [statistics.median(ours[column] - without[column] for without, ours in pairs) for column in range(4)]
        row = {"tensors": len(work.parameters), "step ms": bare[0] * 1e3, "% of a step": 100 * added[0] / bare[0]}
        row |= {"% with loss.item()": 100 * added[1] / bare[1], "waits": added[2], "added MiB": added[3] / 2**20}
        row["statistics, times the floor"] = _reading_over_the_floor(work)
        if find_spec("msprobe"):
            with msprobe(work, Path(folder)) as monitored:
                monitored()
                row["msprobe, % of a step"] = 100 * (work.seconds(monitored, 3) / bare[0] - 1)
    return row
