"""Runs of any size, written through the real exporter with no training behind them."""

import time
from pathlib import Path

import numpy as np

from trainprobe.core import schema
from trainprobe.core.config.settings import Settings
from trainprobe.core.launch import Launch
from trainprobe.core.monitors.registry import TENSOR_MONITORS
from trainprobe.core.scalars import shorten
from trainprobe.core.schema.batch import StepBatch, Vocabulary
from trainprobe.core.schema.steps import OpenRow, StepRow
from trainprobe.core.schema.tensors import TensorRow
from trainprobe.exporters.store.store import Store

SCOPES = [schema.PARAM_PRE, schema.GRAD, schema.EXP_AVG, schema.EXP_AVG_SQ, schema.PARAM_POST]
NUMEL = 4096


def name_of(index):
    return f"blocks.{index // 10}.part{index % 10}.weight"


def generate(out, steps, tensors, ranks=1, spike=None, nan=None, name_of=name_of, spikes=()):
    """Ranks are replicas. `spike` and `nan` are a step and a tensor's index, for its gradient.

    `spikes` are more such, in gradients that are too small to show in the whole norm.
    """
    for rank in range(ranks):
        words, random = Vocabulary(), np.random.default_rng(0)
        store = Store(Path(out), Settings(out=Path(out)), Launch(rank, ranks), words)
        names = [name_of(index) for index in range(tensors)]
        placement = "Replicate()" if ranks > 1 else None
        store.add_tensor_rows(
            [TensorRow("0", 0, 0, n, (64, 64), (64, 1), "float32", "cpu", True, 0, (), placement) for n in names]
        )
        keys = np.array(
            [np.zeros(5 * tensors), np.tile(words.names.codes(names), 5), words.scopes.codes(SCOPES).repeat(tensors)],
            np.int32,
        )
        sizes = np.outer([1, 0.01, 0.003, 1e-6, 1], random.uniform(0.5, 2, tensors)).ravel()
        sizes[[tensors + index for _, index in spikes]] *= 1e-4
        checksums, batches = random.integers(1 << 62, size=5 * tensors), []
        for step in range(steps):
            checksums = np.append(checksums[-tensors:], random.integers(1 << 62, size=4 * tensors))
            stats = _stats(random, sizes * (1 + 0.2 * np.sin(step / steps * 9)), checksums)
            norms = stats[schema.NORM].view(np.float64)
            for _, index in (one for one in (spike or (), *spikes) if one[:1] == (step,)):
                norms[tensors + index] *= 1e4
            if nan and step == nan[0]:
                stats[schema.NANS, tensors + nan[1]] = 3
            loss = 2 + np.exp(-step / steps * 4) + 0.01 * random.standard_normal()
            norm = float(np.linalg.norm(norms[tensors : 2 * tensors]))
            row = OpenRow.of(
                StepRow("0", step, time.time(), 1.0, loss, 1e-3, [1e-3], norm, monitors=TENSOR_MONITORS, compute_s=0.8)
            )
            row.close()
            signals = shorten(random.uniform(0.9, 1.1, (6, tensors)) * [[1e-3], [1e-3], [0], [0.5], [0.2], [1]])
            batches.append(StepBatch(row, (), keys, stats, keys[:2, :tensors], signals, np.full(tensors, NUMEL)))
            if 5 * tensors * len(batches) > 20_000 or step == steps - 1:
                store.append(batches), store.seal_parts_and_save_manifest(), batches.clear()
        store.finish()
    return out


def _stats(random, sizes, checksums):
    stats, noise = np.zeros((9, len(sizes)), np.int64), random.uniform(0.95, 1.05, (4, len(sizes)))
    floats = shorten(noise * sizes * [[-0.05], [0.05], [1e-4], [1]])
    stats[schema.NUMEL], stats[schema.MIN : schema.NANS], stats[schema.CHECKSUM] = (
        NUMEL,
        floats.view(np.int64),
        checksums,
    )
    return stats
