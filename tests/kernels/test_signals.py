import math

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from meter import Meter

from trainprobe.core.source import Signal

pytestmark = pytest.mark.usefixtures("host_kernels")
METERS = {exact: Meter(exact=exact) for exact in (False, True)}


def measure(before, after, g, m, v, exact):
    meter, sampled = METERS[exact], before.numel() if exact else min(before.numel(), 4096)
    norm, unmoved = meter.signal(Signal.UPDATE, [before], [after])[:, 0]
    norm *= math.sqrt(before.numel() / sampled)
    rms, (agreement,) = meter.signal(Signal.ADAM, [g], [m], [v])[:, 0], meter.signal(Signal.AGREEMENT, [g], [m])[0]
    keys = "update_norm", "unmoved", "sign_agreement", "adam_update_rms", "adam_grad_rms"
    return dict(zip(keys, (norm, unmoved, agreement, *rms), strict=True))


def expected(*tensors):
    before, after, g, m, v = (oracle.contents(tensor)[0] for tensor in tensors)
    result = oracle.signals(before, after, g, m, m, v, 3, (0.9, 0.99), 1e-8)
    del result["update_ratio"]
    return result


def tensors_of(shape, dtype, scale=1.0):
    torch.manual_seed(0)
    before, change, g, m, v = (torch.randn(shape, dtype=torch.float64) * scale for _ in range(5))
    return [tensor.to(dtype) for tensor in (before, before + change / 300, g, m + g, v.abs())]


@given(
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    rows=st.integers(1, 120),
    columns=st.integers(1, 120),
    power=st.integers(-36, 30),
    transposed=st.lists(st.booleans(), min_size=5, max_size=5),
)
def test_exact_signals_of_any_type_layout_and_magnitude(dtype, rows, columns, power, transposed):
    tensors = tensors_of((rows, columns), dtype, 10.0 ** (power // 10 if dtype == torch.float16 else power))
    tensors = [t.t().contiguous().t() if flip else t for t, flip in zip(tensors, transposed, strict=True)]
    oracle.assert_signals(measure(*tensors, exact=rows * columns > 4096), expected(*tensors))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_a_sample_is_close_and_does_not_depend_on_the_layout(dtype):
    tensors = tensors_of((512, 1024), dtype)
    sampled = measure(*tensors, exact=False)
    whole = expected(*tensors)
    for key in ("update_norm", "unmoved", "sign_agreement"):
        assert sampled[key] == pytest.approx(whole[key], rel=0.08, abs=1e-3)
    assert sampled == measure(*(t.t().contiguous().t() for t in tensors), exact=False)


@pytest.mark.parametrize("part", [np.s_[:256], np.s_[256:], np.s_[:, :512], np.s_[:, 512:], np.s_[:, ::2]], ids=str)
def test_the_sample_is_spread_over_rows_and_columns(part):
    before = torch.zeros(512, 1024)
    after = before.clone()
    after[part] = 1
    assert measure(before, after, before, before, before, exact=False)["unmoved"] == pytest.approx(0.5, abs=0.08)


def test_elements_that_are_not_finite_are_left_out():
    before, after = torch.zeros(4), torch.tensor([3, 4, math.nan, math.inf])
    g, v = torch.tensor([1, -1, math.nan, 1]), torch.tensor([1, 1, 1, math.inf])
    got = measure(before, after, g, torch.ones(4), v, exact=False)
    assert (got["update_norm"], got["sign_agreement"]) == (5, 2 / 3)
    assert got["adam_grad_rms"] == pytest.approx(math.sqrt(1 - 0.99**3))
    assert np.isnan(list(measure(*[torch.full((4,), math.nan)] * 5, exact=False).values())).sum() == 4


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_an_update_whose_square_leaves_float64(size):
    before = torch.zeros(4, dtype=torch.float64)
    assert measure(before, before + size, before, before, before, False)["update_norm"] == pytest.approx(
        2 * size, abs=0
    )
