"""What was run: the command, the commit, the machine, and the environment variables that bear on numerics."""

import contextlib
import functools
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

from trainprobe.core.secrets import safe_command, without_secrets

_VARIABLES = (
    *("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "CUDA_LAUNCH_BLOCKING"),
    *("CUDA_DEVICE_MAX_CONNECTIONS", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "TORCH_CUDNN_V8_API_DISABLED"),
    *("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "FLASH_ATTENTION_DETERMINISTIC"),
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_NVLS_ENABLE", "NCCL_COLLNET_ENABLE", "NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"),
    *("NCCL_SHM_DISABLE", "NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_DEBUG", "TORCH_NCCL_ASYNC_ERROR_HANDLING"),
    *(
        "HCCL_DETERMINISTIC",
        "HCCL_ALGO",
        "HCCL_OP_EXPANSION_MODE",
        "HCCL_BUFFSIZE",
        "HCCL_EXEC_TIMEOUT",
        "HCCL_CONNECT_TIMEOUT",
    ),
    *(
        "LCCL_DETERMINISTIC",
        "CLOSE_MATMUL_K_SHIFT",
        "ASCEND_LAUNCH_BLOCKING",
        "INF_NAN_MODE_ENABLE",
        "TASK_QUEUE_ENABLE",
    ),
    *("MS_ASCEND_CHECK_OVERFLOW_MODE", "PYTORCH_NPU_ALLOC_CONF", "TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"),
    *(
        "OMP_NUM_THREADS",
        "MKL_NUM_THREADS",
        "MKL_CBWR",
        "ONEDNN_DEFAULT_FPMATH_MODE",
        "ATEN_CPU_CAPABILITY",
        "PYTHONHASHSEED",
    ),
)
_HARDWARE_FILES = {
    "cpu": ("/proc/cpuinfo", r"model name\s*: (.+)"),
    "nvidia driver": ("/proc/driver/nvidia/version", r"(\d+\.\d+(?:\.\d+)?)"),
    "amd driver": ("/sys/module/amdgpu/version", r"(\S+)"),
    "ascend driver": ("/usr/local/Ascend/driver/version.info", r"Version=(\S+)"),
}
_GIT_TIMEOUT_S = 5.0


def launch_facts() -> dict[str, Any]:
    """Return the command line, the relevant environment variables, the CPU and drivers, and the memory limit.

    All of these are quick to find, and secrets are hidden.
    """
    devices = {"cpu": platform.machine()}
    for name, (path, pattern) in _HARDWARE_FILES.items():
        with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
            devices |= {name: match[1]} if (match := re.search(pattern, file.read(4096))) else {}
    variables = {name: without_secrets(os.environ[name]) for name in _VARIABLES if name in os.environ}
    return {
        "command": safe_command(sys.argv),
        "variables": variables,
        "devices": devices,
        "memory_limit": _memory_limit(),
    }


def _memory_limit() -> int:
    """Return the bytes of host memory that the process may use: the machine's, or its cgroup's limit if lower."""
    limits = [int(psutil.virtual_memory().total)]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def script_folder() -> str:
    """Return the main script's folder, or the working directory if there is no script or it is in site-packages."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return os.getcwd() if script is None or "-packages" in script else os.path.dirname(os.path.abspath(script))


@functools.lru_cache(4)
def git_facts(folder: str) -> dict[str, Any] | None:
    """Return the commit of a folder's git repository and whether a tracked file was changed, or None if unknown."""
    command = "git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", folder, "status"
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        options = "--porcelain=v2", "--branch", "--no-ahead-behind", "--untracked-files=no"
        status = subprocess.run(
            (*command, *options), stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_TIMEOUT_S
        )
        if commit := re.search(rb"^# branch\.oid ([0-9a-f]+)$", status.stdout, re.M):
            return {"commit": commit[1].decode(), "changed": bool(re.search(rb"^[^#\n]", status.stdout, re.M))}
    return None
