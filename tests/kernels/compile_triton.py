"""Compiles the Triton kernels with no device: `compile_triton.py cuda|hip|npu` prints a line of JSON for each."""

import json
import re
import subprocess
import sys
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

from trainprobe.kernels.device.fused import backend, kernels

TYPES = [("float32", False), ("bfloat16", False), ("float16", False), ("float32", True)]


def sources(ways):
    """`ways` has pairs of STRIDED and NARROW."""
    reads = [
        dict(zip(("DTYPE", "DIVIDES", "STRIDED", "NARROW"), (*kind, *way), strict=True))
        for way in ways
        for kind in TYPES
    ]
    for kernel, variants in ((kernels.read, reads), (kernels.compare, [{"SIGNAL": signal} for signal in range(3)])):
        for constants in variants:
            signature = {name: "i64" for name in kernel.arg_names if name not in constants}
            if not triton.__version__.startswith("3.2"):
                signature |= dict.fromkeys(constants, "constexpr")
            yield constants, triton.compiler.ASTSource(kernel, signature, constants)


def cuda():
    def dump(option):
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, "kernel.cubin"], text=True)

    for constants, source in sources([(False, False), (True, False), (False, True)]):
        if constants.get("DTYPE") != "float32" and (constants.get("STRIDED") or constants.get("NARROW")):
            continue
        made = triton.compile(
            source, GPUTarget("cuda", 80 if constants.get("DIVIDES") else 90, 32), backend.CUDA_OPTIONS
        )
        Path("kernel.cubin").write_bytes(made.asm["cubin"])
        blocks = dump("-sass").split(" BRA ")
        row = {"flushes": ".ftz" in made.asm["ptx"], "registers": int(re.search(r"REG:(\d+)", dump("-res-usage"))[1])}
        if constants.get("NARROW"):
            row["per element"] = max(block.count(";") for block in blocks if "LDG.E" in block) / 8
        elif wide := [block.count(";") for block in blocks if "LDG.E.128" in block]:
            row["per element"] = max(wide) / (16 if constants["DTYPE"] == "float32" else 32)
        yield constants | row


def hip():
    for constants, source in sources([(False, False)]):
        if not constants.get("DIVIDES") and constants.get("DTYPE") != "float16":
            code = triton.compile(source, GPUTarget("hip", "gfx942", 64), backend.ROCM_OPTIONS).asm["amdgcn"]
            yield constants | {
                "wide loads": "load_dwordx4" in code,
                "spills": int(re.search(r"vgpr_spill_count: (\d+)", code)[1]),
            }


def npu():
    """As far as triton-ascend goes without CANN: to the Linalg dialect, which its closed compiler takes."""
    from triton._C.libtriton import ir
    from triton.backends.ascend import compiler

    ascend = compiler.AscendBackend(GPUTarget("npu", "Ascend910B3", 0))
    options = ascend.parse_options({})
    for constants, source in sources([(False, True)]):
        ir.load_dialects(context := ir.context())
        module = source.make_ir(options, ascend.get_codegen_implementation(), ascend.get_module_map(), context)
        lowered = compiler.ttir_to_linalg(
            compiler.make_ttir(module, vars(options), options), vars(options), options, named_ops=True
        )
        Path(f"{'-'.join(map(str, constants.values()))}.mlir").write_text(lowered)
        yield constants | {
            "types": sorted(set(re.findall(r"\b(?:f64|ui\d+)\b|(?<=x)f64", lowered))),
            "while": "scf.while" in lowered,
            "compared integer vectors": len(re.findall(r"arith\.cmpi .*: tensor<", lowered)),
        }


if __name__ == "__main__":
    for row in {"cuda": cuda, "hip": hip, "npu": npu}[sys.argv[1]]():
        print(json.dumps(row), flush=True)
