"""The portable back end uses only operators that torch_npu and MindSpore list for Ascend."""

import contextlib
import inspect
import os
import re
from pathlib import Path

import mindspore as ms
import torch
from ruamel.yaml import YAML
from torch.utils._python_dispatch import TorchDispatchMode

from trainprobe.adapters.mindspore.device import arrays
from trainprobe.adapters.torch import _compat
from trainprobe.adapters.torch.device.arrays import TorchArrays
from trainprobe.core.source import Sampling
from trainprobe.kernels.cpu.table import I32, Form
from trainprobe.kernels.device import check
from trainprobe.kernels.device.channel import Channel
from trainprobe.kernels.device.other_types import IntegerPart
from trainprobe.kernels.device.portable import Portable


def test_torch_npu(monkeypatch):
    used = set()

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            # A view runs no kernel, and a composite operator comes here again as its parts.
            is_composite = func.has_kernel_for_dispatch_key("CompositeExplicitAutograd")
            used.update([func.name().removeprefix("aten::")] * (not func.is_view and not is_composite))
            return func(*args, **kwargs or {})

    (device := TorchArrays(torch.device("cpu"))).multiplies_int8 = False
    backend, channel = Portable(device), Channel(device)
    monkeypatch.setattr(_compat, "without_dispatch_modes", contextlib.nullcontext)
    with Operators():
        for dtype in check.TYPES:
            assert check.faults(backend, dtype) == []
        integers = torch.arange(20_000, dtype=torch.int32)
        part = IntegerPart(backend, [Form(None, I32, len(integers))], None, channel)
        part.read([integers], [integers.data_ptr()], 1.0, True, Sampling.KEPT)
    table = Path(os.environ["TORCH_NPU"], "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml")
    listed = {
        str(one["func"] if isinstance(one, dict) else one).partition("(")[0]
        for one in YAML(typ="safe").load(table)["supported"]
    }
    assert len(used) > 15
    assert used - listed == set()


def test_mindspore():
    used = set(re.findall(r"\b(mint|ops)\.(\w+)\(", inspect.getsource(arrays.MindSporeArrays)))
    assert len(used) > 8
    for module, name in used:
        assert re.search(r"Supported Platforms:\s*``Ascend``", getattr(getattr(ms, module), name).__doc__), name
