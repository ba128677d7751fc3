"""What the rows should hold, worked out in NumPy from the definitions in docs/tables.md."""

import math

import numpy as np
import pytest

MASK = 2**64 - 1


def _splitmix(n):
    z = (n + 1) * 0x9E3779B97F4A7C15 & MASK
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
    return z ^ z >> 31


KEYS = np.array([_splitmix(j) >> 32 | 1 for j in range(2048)], np.uint64)


def checksum(data, numel):
    words = np.frombuffer(data + bytes(-len(data) % 8192), "<u4").astype(np.uint64).reshape(-1, 2048)
    total = sum(int(part) * (_splitmix(2048 + b) | 1) for b, part in enumerate((words * KEYS).sum(axis=1)))
    return ((total + numel * 0x9E3779B97F4A7C15) + 2**63 & MASK) - 2**63


def contents(tensor):
    """A tensor of either framework as its values in float64 or complex128, and its bytes in logical order."""
    if hasattr(tensor, "asnumpy"):
        tensor = tensor.asnumpy()
    if isinstance(tensor, np.ndarray):
        with np.errstate(invalid="ignore"):
            return tensor.astype(np.complex128 if tensor.dtype.kind == "c" else np.float64).ravel(), tensor.tobytes()
    import torch

    tensor = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
    values = flat.to(torch.complex128 if flat.is_complex() else torch.float64).numpy()
    return values, flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def stats(tensor):
    values, data = contents(tensor)
    if values.dtype.kind == "c":
        with np.errstate(all="ignore"):
            values = np.where(np.isnan(values), np.nan, np.hypot(values.real, values.imag))
    finite = values[np.isfinite(values)]
    row = {
        "numel": values.size,
        "nans": int(np.isnan(values).sum()),
        "infs": int(np.isinf(values).sum()),
        "zeros": int((values == 0).sum()),
        "checksum": checksum(data, values.size),
    }
    if not finite.size:
        return row | dict.fromkeys(["min", "max", "mean", "norm", "rms"], math.nan)
    scale = float(np.abs(finite).max()) or 1.0
    rms = math.sqrt(np.mean((finite / scale) ** 2))
    mean, norm = float(np.mean(finite / scale)) * scale, rms * math.sqrt(finite.size) * scale
    return row | {"min": finite.min(), "max": finite.max(), "mean": mean, "norm": norm, "rms": rms * scale}


def assert_stats(row, expected, where=""):
    for key in ("numel", "nans", "infs", "zeros", "checksum"):
        assert row[key] == expected[key], (key, where)
    for key in ("min", "max"):
        assert row[key] == pytest.approx(expected[key], rel=0, abs=0, nan_ok=True), (key, where)
    assert row["norm"] == pytest.approx(expected["norm"], rel=1e-5, abs=1e-323, nan_ok=True), where
    slack = 0 if math.isnan(expected["rms"]) else 1e-5 * expected["rms"] + 1e-323
    assert row["mean"] == pytest.approx(expected["mean"], rel=0, abs=slack, nan_ok=True), where


class Witness:
    """Collects the rows that a run should have, from explicit calls in the loop and with no hook."""

    def __init__(self):
        self.rows = {}
        self.step = 0

    def see(self, scope, named):
        for name, tensor in dict(named).items():
            if tensor is not None:
                self.rows[self.step, name, scope] = stats(tensor)

    def assert_equals(self, frame):
        assert self.rows
        got = {(row["step"], row["name"], row["scope"]): row for row in frame.to_dict("records")}
        assert len(got) == len(frame)
        assert sorted(got) == sorted(self.rows)
        for key, expected in self.rows.items():
            assert_stats(got[key], expected, key)

    def grad_norm(self, step):
        return math.hypot(*(row["norm"] for (s, _, scope), row in self.rows.items() if (s, scope) == (step, "grad")))


def signals(before, after, gradient, momentum, m, v, step, betas, eps):
    """Of one Adam update, from flat float64 arrays. `step` counts from 1; `betas` is None with no bias correction."""
    m_hat, v_hat = (m, v) if betas is None else (m / (1 - betas[0] ** step), v / (1 - betas[1] ** step))
    signed = (gradient != 0) & (momentum != 0)
    return {
        "update_norm": np.linalg.norm(after - before),
        "update_ratio": np.linalg.norm(after - before) / (np.linalg.norm(before) or math.nan),
        "unmoved": np.mean(after.view(np.int64) == before.view(np.int64)),
        "sign_agreement": np.mean((gradient > 0)[signed] == (momentum > 0)[signed]) if signed.any() else math.nan,
        "adam_update_rms": np.sqrt(np.mean((m_hat / (np.sqrt(v_hat) + eps)) ** 2)),
        "adam_grad_rms": np.sqrt(np.mean((gradient / np.maximum(np.sqrt(v_hat), eps)) ** 2)),
    }


def assert_signals(row, expected, rel=1e-5):
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=rel, abs=0, nan_ok=True)


def assert_near(row, expected, where=""):
    """For an oracle whose own hooks change the last bits of a gradient."""
    assert (row["numel"], row["nans"], row["infs"]) == (expected["numel"], expected["nans"], expected["infs"]), where
    for key in ("min", "max", "mean", "norm"):
        assert row[key] == pytest.approx(expected[key], rel=1e-4, abs=1e-4 * expected["rms"]), (key, where)


def assert_histogram(row, values):
    import torch

    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    counts = values.size, (values == 0).sum(), np.isnan(values).sum(), np.isinf(values).sum()
    assert (row["numel"], row["zeros"], row["nans"], row["infs"]) == counts
    for key, sign in (("positive", 1), ("negative", -1)):
        exponents = np.frexp(values[np.isfinite(values) & (sign * values > 0)])[1] - 1
        expected = dict(zip(*np.unique(exponents.clip(-150, 128), return_counts=True), strict=True))
        assert {row["first_exponent"] + i: count for i, count in enumerate(row[key]) if count} == expected
    for key, dtype in (("fp16", torch.float16), ("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)):
        info = torch.finfo(dtype)
        least, last_step = info.smallest_normal * info.eps, 2.0 ** math.floor(math.log2(info.max)) * info.eps
        with np.errstate(over="ignore"):  # np.round takes a tie to the even neighbour, as a cast does
            under, over = np.round(sizes / least) == 0, np.round(sizes / last_step) > info.max / last_step
        shares = [flags.sum() / values.size if values.size else None for flags in (under, over)]
        assert [row[f"{key}_underflow"], row[f"{key}_overflow"]] == shares


def attention(logits):
    """The largest logit and the mean entropy, over the queries that see some key."""
    rows = np.asarray(logits, np.float64).reshape(-1, logits.shape[-1])
    rows = rows[rows.max(axis=1) > -1e30]
    weights = np.exp(rows - rows.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    entropy = -(weights * np.log(np.where(weights > 0, weights, 1))).sum(axis=1).mean()
    return {"queries": len(rows), "keys": logits.shape[-1], "max_logit": rows.max(), "entropy": entropy}


def assert_attention(row, logits):
    expected = attention(logits)
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def of_magnitudes(dtype, size, seed, magnitudes, offset, special):
    """A PyTorch tensor with a stretch for each of `magnitudes`, which go from 0 to 1 over the type's whole range."""
    import torch

    random, limits = np.random.default_rng(seed), torch.finfo(dtype)
    low, high = math.log2(limits.smallest_normal) + math.log2(limits.eps), math.log2(limits.max) - 1
    scales = np.array([2 ** (low + share * (high - low)) for share in magnitudes])
    values = (random.standard_normal(size) + offset) / (4 + abs(offset))
    values *= scales[np.arange(size) * len(scales) // max(size, 1)]
    for value in special if size else ():
        values[random.integers(size, size=random.integers(1, 40))] = value
    return torch.from_numpy(values).to(dtype)
