"""Audited runs on several ranks. Each returns whether its weights are those of its twin without the audit."""

import itertools

import torch
from audited import Model, next_token_loss, tokens, train
from torch import distributed, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.nn import functional as differentiable
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from trainprobe.adapters.torch.device.tensors import local_part
from trainprobe.core.pause import PAUSE


def _own_tokens(length=20):
    return [tokens(length=length) for _ in range(2)][distributed.get_rank()]


def _own_pass(model):
    next_token_loss(model(ids := _own_tokens()), ids).backward()


def _sharded(model, **options):
    for block in model.blocks:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def _twins(out, make, passes=_own_pass, **settings):
    models = [make(), make()]
    for folder, model in zip((out, None), models, strict=True):
        train(folder, model, passes, **settings)
    pairs = zip(*(model.parameters() for model in models), strict=True)
    return all(torch.equal(local_part(first), local_part(second)) for first, second in pairs)


def ddp(out):
    return _twins(out, lambda: DistributedDataParallel(Model(dropout=0.1)))


def fsdp2(out):
    return _twins(out, lambda: _sharded(Model(dropout=0.1)), steps=6, audit={"every": 4})


def fsdp2_in_bfloat16(out):
    return _twins(out, lambda: _sharded(Model(dropout=0.1), mp_policy=MixedPrecisionPolicy(torch.bfloat16)))


def fsdp2_llama(out):
    from language import batch, llama

    def make():
        torch.manual_seed(0)
        fully_shard((model := llama(2)).model.layers[0])
        return fully_shard(model)

    def passes(model):
        torch.manual_seed(distributed.get_rank())
        given = batch(length=None if distributed.get_rank() else 9)  # only one rank has padding
        model(**given, num_items_in_batch=20).loss.backward()

    return _twins(out, make, passes)


def fsdp2_with_a_detach(out):
    return _twins(out, lambda: _sharded(Model(lambda x: x * x.detach().sigmoid())))


def fsdp2_out_of_memory_on_one_rank(out):
    replays = itertools.count()

    def scarce(x):
        if PAUSE.is_on and distributed.get_rank() == 1 and next(replays) % 5 == 4:
            raise torch.OutOfMemoryError
        return x.relu()

    return _twins(out, lambda: _sharded(Model(scarce)))


def one_rank_is_corrupt(out):
    calls = itertools.count()

    def corrupt(x):
        return x.relu() + (not PAUSE.is_on and next(calls) == 4 and distributed.get_rank() == 1)

    train(out, DistributedDataParallel(Model(corrupt)), _own_pass, steps=6, audit={"every": 2})
    return True


def each_rank_takes_its_own_mean(out):
    def passes(model):
        next_token_loss(model(ids := _own_tokens(20 - 10 * distributed.get_rank())), ids).backward()

    return _twins(out, lambda: DistributedDataParallel(Model()), passes)


def the_wrapper_is_bypassed(out):
    return _twins(out, lambda: DistributedDataParallel(Model()), lambda model: _own_pass(model.module))


def _contrastive(out, gather):
    def make():
        torch.manual_seed(0)
        return DistributedDataParallel(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)))

    def passes(model):
        queries, keys = model(torch.randn(2, 2, 6, 8)[distributed.get_rank()])
        F.cross_entropy(queries @ torch.cat(gather(keys)).T, torch.arange(6) + 6 * distributed.get_rank()).backward()

    return _twins(out, make, passes, audit={"skip": "isolation"})


def a_gather_drops_its_gradient(out):
    def gather(keys):
        distributed.all_gather(gathered := [torch.empty_like(keys) for _ in range(2)], keys)
        return gathered

    return _contrastive(out, gather)


def a_gather_with_its_gradient(out):
    return _contrastive(out, differentiable.all_gather)
