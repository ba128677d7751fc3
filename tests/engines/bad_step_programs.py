"""Rank 1 meets a bad sample. Each program returns its state with the probe, and that of its twin without."""

import datetime
import itertools
import warnings

import torch
from bad_steps import BAD_BATCH, Net, batches_of, data, left_behind, lightning_module, train
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import trainprobe
from trainprobe.adapters.torch.replay import ranks
from trainprobe.adapters.torch.step.scaling import Scaling
from trainprobe.core.pause import PAUSE
from trainprobe.core.runtime import process
from trainprobe.replay.judge import StepJudge


def _own(fault, without=(), **options):
    return batches_of(data(fault if distributed.get_rank() == 1 else None, **options), without)


def _sharded(model):
    fully_shard(model.body[0]), fully_shard(model.body[4])
    return fully_shard(model, ignored_params={model.magnitude.gain})


def _skipped(out, fault, lost=(BAD_BATCH,), **loop):
    return train(_own(fault), **loop, out=out, bad_step="skip", strict=True), train(_own(None, lost), **loop)


def ddp(out):
    return _skipped(out, "backward", (2, 3), wrap=DistributedDataParallel, accumulate=2, scaler=True, clip=True)


def ddp_with_unused_parameters(out):
    return _skipped(out, "forward", wrap=lambda model: DistributedDataParallel(model, find_unused_parameters=True))


def fsdp2(out):
    return _skipped(out, "forward", wrap=_sharded)


def fsdp2_backward(out):
    return _skipped(out, "backward", wrap=_sharded)


def fsdp2_explained(out):
    loop = {"wrap": _sharded, "accumulate": 2}
    explained = train(_own("forward"), **loop, out=out, bad_step="explain", monitors="all")
    return explained, train(_own("forward"), **loop)


def fsdp2_restored(out):
    model = _sharded(Net())
    optimizer = torch.optim.AdamW(model.parameters())
    trainprobe.load(out.with_name("fsdp2")).incidents()[0].restore(model, optimizer)
    twin = train(_own(None)[:BAD_BATCH], wrap=_sharded)
    del twin["scale"]
    return left_behind(model, optimizer), twin


def fsdp2_side_pass(out):
    def compiled(model):
        model.body.compile(backend="aot_eager")
        return fully_shard(model, ignored_params={model.magnitude.gain})

    return train(_own(None), wrap=compiled, out=out, side_pass=True, monitors="all", every=3), train(
        _own(None), wrap=compiled
    )


def spike(out):
    def run(fault, without=(), **settings):
        batches = _own(fault, without, batches=34, sample=242)
        return train(batches, Net(nn.Identity), wrap=DistributedDataParallel, **settings)

    return run("outlier", out=out, bad_step="skip"), run(None, [30])


def flaky(out):
    def run(without=(), **settings):
        model, calls = Net(), iter(range(100))
        if settings and distributed.get_rank() == 1:
            model.body[0].register_forward_hook(lambda module, args, y: y * torch.nan if next(calls) == 2 else y)
        return train(_own(None, without), model, wrap=DistributedDataParallel, **settings)

    return run(out=out, bad_step="skip"), run([2])


def under_lightning(out):
    import lightning

    from trainprobe.adapters.lightning import ProbeCallback

    def run(batches, *callbacks):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        options = {"max_epochs": 1, "accelerator": "cpu", "devices": 2, "strategy": "ddp"}
        lightning.Trainer(callbacks=list(callbacks), **options, **quiet).fit(
            module := lightning_module(), iter(batches)
        )
        return left_behind(module, module.adam)

    return run(_own("forward"), ProbeCallback(out=out, bad_step="skip")), run(_own(None, [BAD_BATCH]))


def one_rank_only(out, wrap=DistributedDataParallel):
    patience, ranks.MEETING_PATIENCE_S = ranks.MEETING_PATIENCE_S, 0.2
    settings = {"out": out, "bad_step": "skip"} if distributed.get_rank() == 1 else {}
    with warnings.catch_warnings(record=True) as caught:
        explained = train(_own("forward"), wrap=wrap, **settings)
    ranks.MEETING_PATIENCE_S = patience
    assert not settings or any("not every rank has this setting" in str(one.message) for one in caught)
    return explained, train(_own("forward"), wrap=wrap)


def one_sharded_rank_only(out):
    ranks._meetings["trainprobe/" + ranks.ranks_text([0, 1])] = 100  # rank 0 has missed the last meeting
    return one_rank_only(out, _sharded)


def reduced_by_hand(out):
    def by_hand(model):
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda one: distributed.all_reduce(one.grad))
        return model

    return _skipped(out, "forward", wrap=by_hand)


def _is_second():
    return distributed.get_rank() == 1


def _short_of_memory(model, where):
    """Make a replay raise on rank 1, in the middle of its forward or its backward pass."""

    def fail(*_):
        if PAUSE.is_on and _is_second():
            raise torch.OutOfMemoryError("out of memory")

    def hook(module, args, result):
        fail() if where == "forward" else result.register_hook(fail)

    model.body[2].register_forward_hook(hook)
    return model


def replay_raises(out, wrap=DistributedDataParallel, where="forward"):
    return _skipped(out, "forward", wrap=lambda model: wrap(_short_of_memory(model, where)))


def sharded_replay_raises(out):
    return replay_raises(out, _sharded)


def sharded_replay_raises_in_backward(out):
    return replay_raises(out, _sharded, "backward")


def unlike_actions(out):
    settings = {"out": out, "bad_step": "skip" if _is_second() else "explain"}
    explained = train(_own("forward"), wrap=DistributedDataParallel, **settings)
    return explained, train(_own("forward"), wrap=DistributedDataParallel)


def unlike_limits(out):
    batches = _own("forward")
    settings = {"out": out, "bad_step": {"action": "skip", "incidents": 1 if _is_second() else 5}}
    skipped = train([batches[BAD_BATCH], *batches], wrap=DistributedDataParallel, **settings)
    return skipped, train(_own(None, [BAD_BATCH]), wrap=DistributedDataParallel)


def one_stops_its_probe(out, wrap=DistributedDataParallel):
    def stopping(batches):
        for index, batch in enumerate(batches):
            if index == 2 and _is_second():
                process._stop_all()
            yield batch

    return train(stopping(_own("forward")), wrap=wrap, out=out, bad_step="skip"), train(_own("forward"), wrap=wrap)


def one_sharded_rank_stops_its_probe(out):
    return one_stops_its_probe(out, _sharded)


def _with_a_bug(owner, name, call, program):
    """Our own code fails once, on rank 1."""
    real, calls = getattr(owner, name), itertools.count()
    setattr(owner, name, lambda *given: 1 / 0 if next(calls) == call and _is_second() else real(*given))
    try:
        return program()
    finally:
        setattr(owner, name, real)


def _skipped_despite(out, owner, name, call, lost):
    loop = {"wrap": _sharded}
    recorded = _with_a_bug(owner, name, call, lambda: train(_own("forward"), **loop, out=out, bad_step="skip"))
    return recorded, train(_own(None, lost) if lost else _own("forward"), **loop)


def a_bug_before_judging(out):
    return _skipped_despite(out, Scaling, "before_update", 1, [BAD_BATCH])


def a_bug_in_judging(out):
    return _skipped_despite(out, StepJudge, "_find_symptom", BAD_BATCH, [])


def a_bug_in_explaining(out):
    return _skipped_despite(out, StepJudge, "_report_bad_step", 0, [BAD_BATCH])


def one_rank_stalls(out):
    """The other must go on to the program's own collective, whose timeout is the one that counts."""
    group = distributed.new_group(timeout=datetime.timedelta(seconds=3))
    distributed.barrier()
    optimizer = torch.optim.Adam((model := DistributedDataParallel(Net(nn.Identity), process_group=group)).parameters())
    with warnings.catch_warnings(record=True) as caught, trainprobe.attach(model, optimizer, out=out, bad_step="skip"):
        for step, (x, _) in enumerate(_own(None)[:2]):
            model(x).sum().backward()
            if step and _is_second():
                distributed.barrier()
            optimizer.step()
        _is_second() or distributed.barrier()
    return _is_second() or any("has not answered for 1.5 s" in str(warning.message) for warning in caught), True
