"""Checks each back end of a device thoroughly and measures its speed, for the `selftest` command."""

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

_DEVICES_CLASS_NAMES = {"torch": "TorchDevices", "mindspore": "MindSporeDevices"}
_TIMED_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Result:
    """The outcome of checking one back end with one dtype."""

    device: str
    backend: str
    dtype: str
    faults: list[str]
    notes: list[str]  # wrong values that matter little: a device may flush denormals to 0
    gigabytes_per_s: float | None


def _timed_result(
    device: str, backend: str, dtype: str, problems: list[str], prepare_read: Callable[[], Callable[[], Any]]
) -> Result:
    """Build a `Result` from a check's problems, and measure the throughput if none of them is serious.

    `prepare_read` returns the function to time.
    """
    faults, speed = [text for text in problems if " of denormals " not in text], None
    if not faults:
        read, times = prepare_read(), []
        for _ in range(3):
            start = time.perf_counter()
            read()
            times.append(time.perf_counter() - start)
        speed = _TIMED_ELEMENTS * (4 if dtype == "float32" else 2) / min(times) / 1e9
    return Result(device, backend, dtype, faults, [text for text in problems if text not in faults], speed)


def _timing_cases(dtype: str) -> list[check.Case]:
    """Return a single test case that is large enough to time."""
    _, bits, position = check.cases(dtype, False)[0]
    return [("", np.resize(bits, _TIMED_ELEMENTS), position)]


def check_host_kernels(dtype: str, compiles: bool) -> Result:
    """Check and time the CPU kernels for one dtype, compiling them first if `compiles`.

    A run on a device needs no compiled kernels, so its check uses the NumPy ones.
    """
    if compiles:
        COMPILER.compile_here()

    def prepare_read(cases: list[check.Case]) -> Callable[[], Any]:
        """Return a function that computes the cases' statistics on the host."""
        forms, addresses = zip(*(from_array(bits, dtype) for _, bits, _ in cases), strict=True)
        part = HostPart(forms, np.array([case[2] for case in cases]).T.copy())
        return lambda: part.read(cases, list(addresses), 1.0, True, Sampling.NONE)[0]

    cases = check.cases(dtype, True)
    columns = prepare_read(cases)().T.copy()
    problems = [
        text for case, column in zip(cases, columns, strict=True) for text in check.wrong_values(case, dtype, column)
    ]
    return _timed_result("cpu", "host", dtype, problems, lambda: prepare_read(_timing_cases(dtype)))


def _check_backend(backend: Backend, arrays: Arrays, dtype: str) -> Result:
    """Check and time one device back end for one dtype."""

    def prepare_read() -> Callable[[], Any]:
        """Upload a large tensor, and return a function that computes its statistics and waits for them."""
        uploaded = check.Uploaded(backend, _timing_cases(dtype), dtype, Channel(arrays))
        return lambda: uploaded.read(Sampling.NONE)[0]()

    problems = check.faults(backend, dtype, True)
    problems += check.strided_faults(backend, dtype) if backend.reads_in_place(Form(None, 0, 2, (1, 2, 2))) else []
    return _timed_result(arrays.name, backend.name, dtype, problems, prepare_read)


def check_device_backends(framework: str, device: str | None) -> tuple[str, list[Result]]:
    """Check and time every back end of a device, and return the device's description with the results.

    With no `device`, use the framework's accelerator, or else the CPU.
    """
    devices: Devices = getattr(
        importlib.import_module(f"trainprobe.adapters.{framework}.device.arrays"), _DEVICES_CLASS_NAMES[framework]
    )()
    try:
        chosen_device, description = devices.named(device)
    except Exception as error:
        raise SettingsError(f"--device {device}: {framework} cannot use it ({describe(error)})") from error
    choice, results = devices.choice(chosen_device), []
    for index in range(len(choice.makers)):
        try:
            results += [_check_backend(choice.made(index), choice.arrays, dtype) for dtype in check.TYPES]
        except Exception as error:  # noqa: BLE001 - it is the result
            results.append(Result(choice.arrays.name, f"number {index + 1}", "any", [describe(error)], [], None))
    return description, results
