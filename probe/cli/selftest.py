"""`trainprobe selftest`."""

import importlib.util
from dataclasses import asdict
from typing import Annotated

import typer

from trainprobe.cli import output
from trainprobe.cli.demo import FrameworkName
from trainprobe.core.errors import SettingsError
from trainprobe.core.frameworks import FRAMEWORKS


def selftest(
    device: Annotated[str | None, typer.Option(help="Such as cuda:1, npu or cpu. By default, the accelerator.")] = None,
    framework: Annotated[
        FrameworkName | None, typer.Option(case_sensitive=False, help="By default, the first that is installed.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print for machines.")] = False,
) -> None:
    """Check each way of measuring on a device against known values. Exits with 1 if one is wrong."""
    from trainprobe.adapters.common import selftest as checks
    from trainprobe.exporters.store.manifest import environment
    from trainprobe.kernels.device.check import TYPES

    by_device = ["mindspore"] if (device or "").lower().startswith("ascend") else list(FRAMEWORKS)
    wanted = [framework.value] if framework else by_device
    name = next((name for name in wanted if importlib.util.find_spec(name)), None)
    if name is None and (framework or device not in (None, "cpu")):
        raise SettingsError(f"this check needs {' or '.join(wanted)}, which is not installed")
    description, results = ("cpu", []) if name is None else checks.check_device_backends(name, device)
    on_the_cpu = all(result.device.lower() == "cpu" for result in results)
    results = [*(checks.check_host_kernels(dtype, compiles=on_the_cpu) for dtype in TYPES), *results]
    machine = environment()
    versions = {"device": description, "python": machine["python"], "system": machine["system"], **machine["packages"]}
    passed = not any(result.faults for result in results)
    if json:
        output.print_json({"passed": passed, "versions": versions, "results": list(map(asdict, results))})
        raise typer.Exit(not passed)
    screen = output.console()
    screen.print(output.table("versions", ["", ""], versions.items(), 2))
    rows = [
        (result.device, result.backend, result.dtype, "FAILED" if result.faults else "passed", result.gigabytes_per_s)
        for result in results
    ]
    screen.print("", output.table("checks", ["device", "back end", "type", "result", "GB/s"], rows, 4))
    for result in results:
        for label, texts in (("fault", result.faults), ("note", result.notes)):
            for text in texts:
                screen.print(output.cell(f"{label} of {result.backend}: {text}"), soft_wrap=True)
    raise typer.Exit(not passed)
