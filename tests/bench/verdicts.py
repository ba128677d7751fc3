"""Each figure's target, and the verdict on it. A target is never raised: docs/performance.md says why one is missed.

A regression is told from a known miss by `recorded.json`, which `make bench RECORD=1` rewrites.
"""

import json
from pathlib import Path

RECORDED = Path(__file__).with_name("recorded.json")
NOISE = 1.25  # by how much a figure moves between runs
TARGETS = {
    "calls": 600,
    "added, over _foreach_norm": 1.0,
    "added, in steps": 1.0,
    "trainprobe": 1.3,
    "% of a 4,096-token step": 0.7,
    "µs a tensor": 8,
    "µs a module call": 50,
    "first start s": 2.0,
    "diagnose µs a step": 270,
    "activation": 2.0,
    "share of msprobe's": 0.2,
    "calls left when off": 0,
    "µs in all": 100,
    "% of a judged step": 2.0,
    "first audit, in steps": 50,
    "every 1,000 steps, % of a run": 0.5,
    "torch, floors": 6,
    "mindspore, floors": 12,
    "MiB of temporaries": 64,
    "bytes a row": 32,
    "peak GB": 2,
    "files": 50_000,
    "restart, over one rank's": 1.5,
    "report MB": 10,
    "refresh s": 0.3,
    "slowest refresh s": 0.3,
    "once sealed s": 0.3,
    "table s": 2.0,
    "% of a step": 1.0,
    "% with loss.item()": 2.0,
    "statistics, times the floor": 1.5,
    "waits": 0,
    "added MiB": 64,
}
TIMES_THE_SCAN = {"summary s": 2, "diagnose s": 4, "report s": 5}


def targets_of(title, label, row):
    if title.startswith(("variants", "on cpu")) or label == "mlp":
        return {}
    targets = TARGETS | {"recording MB": row.get("allowed MB")}
    if label == "100M rows":
        targets |= {"history s": 0.5} | {key: times * row["bare scan s"] for key, times in TIMES_THE_SCAN.items()}
    return {key: target for key, target in targets.items() if key in row}


class Verdicts:
    def __init__(self):
        self.recorded = json.loads(RECORDED.read_text(encoding="utf-8")) if RECORDED.exists() else {}
        self.measured, self.missed, self.worse = {}, [], []

    def cell(self, name, value, target):
        """Return the text of a table's cell, and note the figure if it has a target."""
        if target is None:
            return f"{value:.3g}"
        self.measured[name] = float(f"{value:.3g}")
        if value <= target:
            return f"{value:.3g} (target {target:.3g}: met)"
        is_worse = value > NOISE * self.recorded.get(name, target / NOISE)
        (self.worse if is_worse else self.missed).append(name)
        return f"**{value:.3g}** (target {target:.3g}: missed{', and WORSE than recorded' * is_worse})"

    def record(self):
        text = json.dumps(self.recorded | self.measured, indent=1, ensure_ascii=False, sort_keys=True)
        RECORDED.write_text(text + "\n", encoding="utf-8")
