"""The fuller check of each back end of a device, with its speed."""

import importlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainprobe.adapters.common.devices import Devices
from trainprobe.core.errors import SettingsError, describe
from trainprobe.core.source import Sampling
from trainprobe.kernels.cpu.compiling import COMPILER
from trainprobe.kernels.cpu.host import HostPart
from trainprobe.kernels.cpu.table import Form, from_array
from trainprobe.kernels.device import check
from trainprobe.kernels.device.arrays import Arrays
from trainprobe.kernels.device.backend import Backend
from trainprobe.kernels.device.channel import Channel

_CLASSES = {"torch": "TorchDevices", "mindspore": "MindSporeDevices"}
_TIMED_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Result:
    device: str
    backend: str
    dtype: str
    faults: list[str]
    notes: list[str]  # wrong values that matter little: a device may flush denormals to 0
    gigabytes_per_s: float | None


def _result(device: str, backend: str, dtype: str, found: list[str], timed: Callable[[], Callable[[], Any]]) -> Result:
    faults, speed = [text for text in found if " of denormals " not in text], None
    if not faults:
        work, times = timed(), []
        for _ in range(3):
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        speed = _TIMED_ELEMENTS * (4 if dtype == "float32" else 2) / min(times) / 1e9
    return Result(device, backend, dtype, faults, [text for text in found if text not in faults], speed)


def _large(dtype: str) -> list[check.Case]:
    _, bits, position = check.cases(dtype, False)[0]
    return [("", np.resize(bits, _TIMED_ELEMENTS), position)]


def of_the_host(dtype: str, compiles: bool) -> Result:
    """A run on a device needs no compiled kernels, so its check takes NumPy's."""
    if compiles:
        COMPILER.compile_here()

    def reader(cases: list[check.Case]) -> Callable[[], Any]:
        forms, addresses = zip(*(from_array(bits, dtype) for _, bits, _ in cases), strict=True)
        part = HostPart(forms, np.array([case[2] for case in cases]).T.copy())
        return lambda: part.read(cases, list(addresses), 1.0, True, Sampling.NONE)[0]

    cases = check.cases(dtype, True)
    columns = reader(cases)().T.copy()
    found = [
        text for case, column in zip(cases, columns, strict=True) for text in check.wrong_values(case, dtype, column)
    ]
    return _result("cpu", "host", dtype, found, lambda: reader(_large(dtype)))


def _of_backend(backend: Backend, arrays: Arrays, dtype: str) -> Result:
    def timed() -> Callable[[], Any]:
        uploaded = check.Uploaded(backend, _large(dtype), dtype, Channel(arrays))
        return lambda: uploaded.read(Sampling.NONE)[0]()

    found = check.faults(backend, dtype, True)
    found += check.strided_faults(backend, dtype) if backend.reads_in_place(Form(None, 0, 2, (1, 2, 2))) else []
    return _result(arrays.name, backend.name, dtype, found, timed)


def of_a_device(framework: str, device: str | None) -> tuple[str, list[Result]]:
    """The device's description and its results. With no `device`, the framework's accelerator or else the CPU."""
    devices: Devices = getattr(
        importlib.import_module(f"trainprobe.adapters.{framework}.device.arrays"), _CLASSES[framework]
    )()
    try:
        found, description = devices.named(device)
    except Exception as error:
        raise SettingsError(f"--device {device}: {framework} cannot use it ({describe(error)})") from error
    choice, results = devices.choice(found), []
    for index in range(len(choice.makers)):
        try:
            results += [_of_backend(choice.made(index), choice.arrays, dtype) for dtype in check.TYPES]
        except Exception as error:  # noqa: BLE001 - it is the result
            results.append(Result(choice.arrays.name, f"number {index + 1}", "any", [describe(error)], [], None))
    return description, results
