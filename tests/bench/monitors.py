"""The monitors that the probe is compared with. Each is a context that yields the step to run."""

import contextlib
import json
import os

import torch


@contextlib.contextmanager
def nothing(workload, folder):
    yield workload.step


@contextlib.contextmanager
def torch_ops(workload, folder):
    """The same statistics from separate operations, with no checksum, signals or file."""
    tensors = workload.tensors()

    def step():
        workload.step()
        for t in tensors:
            t.aminmax(), t.sum(), torch.linalg.vector_norm(t), t.count_nonzero()

    yield step


@contextlib.contextmanager
def msprobe(workload, folder, kinds=("param", "optimizer", "weight_grad")):
    from msprobe.core.monitor_v2.trainer import TrainerMonitorV2

    on = {"enabled": True, "ops": ["min", "max", "mean", "norm", "nans"]}
    monitors = dict.fromkeys(kinds, on)
    config = folder / "config.json"
    settings = {"framework": "pytorch", "output_dir": str(folder), "monitors": monitors, "patch_optimizer_step": False}
    config.write_text(json.dumps(settings))
    monitor = TrainerMonitorV2(str(config))
    monitor.start(model=workload.model, optimizer=workload.optimizer)

    def step():
        workload.step()
        monitor.step()

    yield step
    monitor.stop()
    vars(workload.optimizer).pop("step", None)  # it leaves a patch behind that no longer works
    assert any(folder.rglob("*.csv")), "msprobe wrote nothing"


@contextlib.contextmanager
def wandb_watch(workload, folder):
    """Parameters and gradients only: it does not see optimizer state. Its helper process is not counted."""
    os.environ |= {"WANDB_MODE": "offline", "WANDB_SILENT": "true", "WANDB_ERROR_REPORTING": "false"}
    import wandb

    run = wandb.init(mode="offline", dir=folder)
    run.watch(workload.model, log="all", log_freq=1)

    def step():
        workload.step()
        run.log({})

    yield step
    run.unwatch()
    run.finish()


MONITORS = {
    "torch ops": torch_ops,
    "msprobe": msprobe,
    "wandb": wandb_watch,
}
