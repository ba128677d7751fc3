"""One small transformer from the same weights and data, in several ways, each with a bug that can be put in."""

import sys

import torch
from torch.nn import functional

import trainprobe
from trainprobe.adapters.torch.demo import Transformer

STEPS = 8
# Each bug with the step at which it shows, the globs that its tensor may match, and its scope.
BUGS = {
    "epsilon": (0, "*", "param_post"),
    "division": (0, "head.weight", "grad"),
    "backward": (3, "blocks.1.mlp.fc1.*", "grad"),
}


def model_and_batches():
    torch.manual_seed(0)
    return Transformer(30, width=48, context=12), torch.randint(30, (STEPS, 2, 8, 13))


def loss_of(model, batch):
    return functional.cross_entropy(model(batch[:, :-1]).float().flatten(0, 1), batch[:, 1:].flatten())


def train(
    out, bug=None, dtype=torch.float32, autocast=False, wrap=None, share=slice(None), clip=None, jitter=0, **settings
):
    model, batches = model_and_batches()
    model = wrap(model) if wrap else model.to(dtype)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, eps=1e-3 if bug == "epsilon" else 1e-8)

    def wrong(module, inputs, output):
        return output + (bug == "backward" and step >= 3) * 0.5 * (output - output.detach())

    model.blocks[1].mlp["fc1"].register_forward_hook(wrong)
    with trainprobe.attach(model, optimizer, out=out, strict=True, rules=False, **settings) as probe:
        for step, halves in enumerate(batches):  # noqa: B007
            for half in halves:
                with torch.autocast("cpu", enabled=autocast):
                    loss = loss_of(model, half.roll(jitter, 0)[share]) / (1 if bug == "division" else 2)
                loss.backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step(), optimizer.zero_grad(), probe.log(loss=loss)
    return out


def under_fsdp(folder):
    from torch.distributed.fsdp import fully_shard

    for bug in (None, *BUGS):
        train(folder / str(bug), bug, wrap=fully_shard, share=slice(torch.distributed.get_rank(), None, 2))


def on_mindspore(out, bug=None):
    """Its names lack `attn.` and `mlp.`, and have MindSpore's own words for parameters."""
    import mindspore as ms

    from trainprobe.adapters.mindspore import demo

    class Block(demo.Block):
        def construct(self, x, mask):
            batch, length, width = x.shape
            q, k, v = ms.ops.unstack(self.qkv(self.norm1(x)).reshape(batch, length, 3, 4, -1).transpose(2, 0, 3, 1, 4))
            weights = ms.ops.softmax(q @ k.swapaxes(-1, -2) * (width // 4) ** -0.5 + mask, -1)
            x = x + self.out((weights @ v).swapaxes(1, 2).reshape(batch, length, width))
            hidden = self.fc1(self.norm2(x))
            if self is model.blocks[1] and bug == "backward" and step >= 3:
                hidden = hidden + 0.5 * (hidden - ms.ops.stop_gradient(hidden))
            return x + self.fc2(0.5 * hidden * (1 + ms.ops.erf(hidden * 0.5**0.5)))

    (twin, batches), model = model_and_batches(), demo.Transformer(30, width=48, context=12)
    for block in model.blocks:
        block.__class__ = Block
        block.norm1, block.norm2 = (ms.nn.LayerNorm((48,), epsilon=1e-5) for _ in "12")
    model.update_parameters_name()
    values = {name.replace("attn.", "").replace("mlp.", ""): p for name, p in twin.named_parameters()}
    for name, parameter in model.parameters_and_names():
        name = name.replace("gamma", "weight").replace("beta", "bias").replace("embedding_table", "weight")
        parameter.set_data(ms.Tensor(values[name].detach().numpy()))
    optimizer = ms.nn.Adam(model.trainable_params(), 3e-3, eps=1e-3 if bug == "epsilon" else 1e-8)

    def loss(batch):
        logits = model(batch[:, :-1])
        return ms.ops.cross_entropy(logits.reshape(-1, 30), batch[:, 1:].reshape(-1)) / (1 if bug == "division" else 2)

    with trainprobe.attach(model, optimizer, out=out, strict=True, rules=False):
        for step, halves in enumerate(batches):  # noqa: B007
            passes = [ms.grad(loss, None, optimizer.parameters)(ms.Tensor(half.int().numpy())) for half in halves]
            optimizer(tuple(map(ms.ops.add, *passes)))
    return out


NAMES = {f"blocks.{block}.{part}": f"blocks.{block}" for block in range(2) for part in ("attn", "mlp")}

if __name__ == "__main__":
    import mindspore

    mindspore.runtime.launch_blocking()  # three times as fast on small tensors, and it cannot be undone
    for bug in (None, *BUGS):
        on_mindspore(f"{sys.argv[1]}/{bug}", bug)
