"""Writes the files beside it. It needs the benchmark's environment, which has msprobe: run it with v1, v2 and ours."""

import os
import sys

import torch

import trainprobe

os.chdir(os.path.dirname(os.path.abspath(__file__)))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(6, 24), torch.nn.Tanh(), torch.nn.Linear(24, 3))
optimizer, end_step = torch.optim.Adam(model.parameters(), 0.01), list
if sys.argv[1] == "v1":
    os.environ["MONITOR_OUTPUT_DIR"] = "v1"
    from msprobe.pytorch import TrainerMon

    TrainerMon("v1.json", params_have_main_grad=False).set_monitor(model, optimizer=optimizer, grad_acc_steps=2)
elif sys.argv[1] == "v2":
    from msprobe.core.monitor_v2.trainer import TrainerMonitorV2

    os.mkdir("v2")
    monitor = TrainerMonitorV2("v2.json")
    monitor.start(model=model, optimizer=optimizer, grad_acc_steps=2)
    end_step = monitor.step
else:
    trainprobe.attach(model, optimizer, out="ours", monitors=["param", "grad", "optimizer", "activation"])
for step in range(3):
    for _ in range(2):
        ((model(torch.randn(8, 6)) - 1).square().mean() * (torch.nan if step == 2 else 1)).backward()
    optimizer.step(), end_step(), optimizer.zero_grad()
