"""Training on PyTorch's own engines. Each program gathers its tensors for the oracle in the engine's own way."""

import contextlib
import functools
import gc
import itertools
import os
import time

import oracle
import torch
from ranks import witnessed
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import trainprobe

STATE = ("exp_avg", "exp_avg_sq")


def model_of(seed=0, dtype=torch.float32):
    """The sizes do not divide evenly, and the last bias is empty on all ranks but one."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 76), nn.Tanh(), nn.Linear(76, 33), nn.LayerNorm(33), nn.Linear(33, 1)).to(dtype)


def loss_of(model, seed, dtype=torch.float32):
    return (model(torch.randn(8, 7, generator=torch.Generator().manual_seed(seed)).to(dtype)) - 1).square().mean()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def train(optimizer, named, backward, state=None, steps=3):
    witness = oracle.Witness()
    for witness.step in range(steps):
        optimizer.zero_grad()
        backward(witness.step)
        witness.see("param_pre", {name: whole(p) for name, p in named.items()})
        witness.see("grad", {name: whole(p.grad) for name, p in named.items()})
        optimizer.step()
        witness.see("param_post", {name: whole(p) for name, p in named.items()})
        held = (state or optimizer).state
        for key in STATE:
            witness.see(key, {name: whole(held[p][key]) for name, p in named.items() if p in held})
    return witness


def plain(attach, model, inner=None, data_rank=None, dtype=torch.float32):
    attach(model, optimizer := torch.optim.AdamW(model.parameters(), 0.01, foreach=False))
    rank = dist.get_rank() if data_rank is None else data_rank

    def backward(step):
        for micro in range(2):
            with model.no_sync() if isinstance(model, DDP) and not micro else contextlib.nullcontext():
                loss_of(model, 100 * step + 10 * micro + rank, dtype).backward()

    return train(optimizer, dict((inner or model).named_parameters()), backward)


@witnessed
def ddp(attach):
    return plain(attach, DDP(inner := model_of()), inner)


@witnessed
def ddp_unseen(attach):
    return plain(lambda model, optimizer: attach(model.module, optimizer), DDP(inner := model_of()), inner)


@witnessed
def zero_redundancy(attach):
    model = DDP(model_of())
    attach(model, optimizer := ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))
    named = dict(model.module.named_parameters())
    return train(optimizer, named, lambda step: loss_of(model, step + dist.get_rank()).backward(), optimizer.optim)


def sharded(model, mesh):
    fully_shard(model[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def parallel(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


@witnessed
def fsdp2(attach):
    return plain(attach, sharded(model_of(), line()))


@witnessed
def fsdp2_bf16(attach):
    return plain(attach, sharded(model_of(dtype=torch.bfloat16), line()), dtype=torch.bfloat16)


@witnessed
def tensor_parallel(attach):
    return plain(attach, parallel(model_of(), line()), data_rank=0)


@witnessed
def mesh_2d(attach):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return plain(attach, sharded(parallel(model_of(), mesh["tp"]), mesh["dp"]), data_rank=mesh["dp"].get_local_rank())


@witnessed
def hybrid(attach):
    return plain(attach, sharded(model_of(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))))


def _fsdp1(attach, original):
    policy = functools.partial(dist.fsdp.wrap.size_based_auto_wrap_policy, min_num_params=1000)
    model = FSDP(model_of(), device_id=torch.device("cpu"), use_orig_params=original, auto_wrap_policy=policy)
    gc.freeze()  # as large jobs do, which hides FSDP's handles from `gc.get_objects`
    attach(model.module if original else model, optimizer := torch.optim.AdamW(model.parameters(), 0.01))
    witness = oracle.Witness()

    def see(scope, pick):
        """Through the flat buffers, less their padding."""
        for prefix, unit in (("", model), ("2.", model.module[2])):
            flat, sizes = unit._flat_param, [None] * dist.get_world_size()
            if original:
                own = [pick(p).detach().flatten() if p.numel() else torch.empty(0) for p in flat._params]
                dist.all_gather_object(sizes, [part.clone() for part in own])
                parts = list(map(torch.cat, zip(*sizes, strict=True)))
            else:
                dist.all_gather_object(sizes, pick(flat).detach().clone())
                parts = torch.cat(sizes)[: sum(flat._numels)].split(flat._numels)
            witness.see(scope, {prefix + name: part for name, part in zip(flat._fqns, parts, strict=True)})

    for witness.step in range(3):
        optimizer.zero_grad()
        for micro in range(2):
            loss_of(model, 100 * witness.step + 10 * micro + dist.get_rank()).backward()
        see("param_pre", lambda p: p), see("grad", lambda p: p.grad)
        optimizer.step()
        see("param_post", lambda p: p)
        for key in STATE:
            see(key, lambda p, key=key: optimizer.state[p][key])
    return witness


fsdp1 = witnessed(functools.partial(_fsdp1, original=False))
fsdp1_original = witnessed(functools.partial(_fsdp1, original=True))


def pipeline(out, given=lambda model: model):
    """Both stages have the same names, shapes and first weights, and are no replicas."""
    torch.manual_seed(0)
    rank, model = dist.get_rank(), nn.Sequential(nn.Linear(7, 7), nn.Tanh())
    optimizer = torch.optim.Adam(model.parameters())
    with trainprobe.attach(given(model), optimizer, out=out, monitors=["param", "grad", "optimizer", "collective"]):
        stage = PipelineStage(model, rank, dist.get_world_size(), torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2, nn.functional.mse_loss)
        gc.freeze()

        def backward(_):
            schedule.step(target=torch.ones(4, 7)) if rank else schedule.step(torch.randn(4, 7))

        return train(optimizer, dict(model.named_parameters()), backward).rows


pipeline_of_named_tensors = functools.partial(pipeline, given=nn.Module.named_parameters)


def pipeline_on_nan(out):
    """Its shapes are inferred on uninitialised inputs, which deterministic mode fills with NaN."""
    torch.use_deterministic_algorithms(True)
    stage = PipelineStage(nn.Linear(7, 7), rank := dist.get_rank(), dist.get_world_size(), torch.device("cpu"))
    schedule, optimizer = ScheduleGPipe(stage, 2, nn.functional.mse_loss), torch.optim.Adam(stage.submod.parameters())
    with trainprobe.attach(stage, optimizer, out=out):
        for _ in range(2):
            schedule.step(target=torch.ones(4, 7)) if rank else schedule.step(torch.randn(4, 7))
            optimizer.step(), optimizer.zero_grad()
    torch.use_deterministic_algorithms(False)


def own_experts(out):
    """All ranks begin alike. The program reduces every gradient but those of the experts, which are each rank's own."""
    model = nn.Sequential()
    model.add_module("shared", model_of()), model.add_module("expert", nn.Linear(1, 3))
    with trainprobe.attach(model, optimizer := torch.optim.Adam(model.parameters()), out=out):
        for step in range(4):
            loss_of(model, 10 * step + dist.get_rank()).backward()
            for parameter in model.shared.parameters():
                dist.all_reduce(parameter.grad)
            optimizer.step(), optimizer.zero_grad()


def collectives(out):
    """Returns what each call sent and got. Rank 1 makes its asynchronous call only once rank 0 is past its own."""
    rank, model, seen = dist.get_rank(), model_of(), []
    store = dist.FileStore(f"{out}.store")
    with trainprobe.attach(model, optimizer := torch.optim.SGD(model.parameters()), out=out, monitors="collective"):
        mine = torch.arange(4.0) + 10 * rank
        if rank:
            store.wait(["past"])
        work = dist.all_reduce(summed := mine.clone(), async_op=True)
        store.set("past", "yes")
        work.wait()
        seen.append(("all_reduce", mine, summed.clone()))
        summed.zero_()
        dist.all_gather_into_tensor(gathered := torch.empty(8), mine)
        dist.reduce_scatter_tensor(part := torch.empty(2), mine)
        dist.broadcast(spread := mine.clone(), 1)
        dist.recv(got := torch.empty(4), 0) if rank else dist.send(mine, 1)
        dist.barrier()
        seen += [("all_gather", mine, gathered), ("reduce_scatter", mine, part)]
        seen += [("broadcast", mine if rank else None, spread), ("recv", None, got) if rank else ("send", mine, None)]
        optimizer.step()
    return [(kind, *(None if t is None else oracle.stats(t) for t in tensors)) for kind, *tensors in seen]


def local_gradients(out):
    model, twin = sharded(model_of(), line()), model_of()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with trainprobe.attach(model, optimizer, out=out, monitors="local_grad", start=1):
        for _ in range(2):
            loss_of(model, dist.get_rank()).backward()
            optimizer.step()
    loss_of(twin, dist.get_rank()).backward()
    return {name: oracle.stats(p.grad) for name, p in twin.named_parameters()}


def a_hang(out):
    model = DDP(model_of())
    trainprobe.attach(model, optimizer := torch.optim.SGD(model.parameters()), out=out, monitors="collective")
    for step in range(5):
        if (step, dist.get_rank()) == (3, 1):
            dist.FileStore(f"{out}.store").wait(["never"])
        loss_of(model, step).backward()
        optimizer.step(), optimizer.zero_grad()


def a_call_of_one_rank(out):
    model = DDP(model_of())
    trainprobe.attach(model, optimizer := torch.optim.SGD(model.parameters()), out=out, monitors="collective")
    for step in range(5):
        loss = loss_of(model, step)
        if (step, dist.get_rank()) == (3, 1):
            dist.all_reduce(loss.detach().clone())
        loss.backward()
        optimizer.step(), optimizer.zero_grad()


def parting_until_told(out):
    model = DDP(model_of())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with trainprobe.attach(model, optimizer, out=out, notify=os.environ["RECEIVER"]):
        for step in itertools.count():
            loss_of(model, step * 2 + dist.get_rank()).backward()
            if (step, dist.get_rank()) == (5, 1):
                model.module[0].weight.grad *= 2
            optimizer.step(), optimizer.zero_grad(), time.sleep(0.2)
            dist.all_reduce(told := torch.tensor(float(os.path.exists("told"))))
            if told:
                return
