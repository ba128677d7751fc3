import math

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from meter import Meter

from trainprobe.adapters.torch.device.tensors import host_copy
from trainprobe.kernels.cpu.table import KINDS

pytestmark = [
    pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:Sparse"),
    pytest.mark.usefixtures("host_kernels"),
]
DTYPES = [getattr(torch, name) for name in KINDS if hasattr(torch, name)]
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
SIZES = st.sampled_from([0, 1, 15, 16, 17, 31, 33, 2047, 2048, 2049, 4096, 4097, 9000]) | st.integers(0, 20_000)
SEEDS = st.integers(0, 2**32 - 1)
METER = Meter()


def measure(*tensors, threads=1, divisor=1.0):
    METER.kernels.threads.allowed = lambda: threads
    try:
        return METER.rows(*tensors, divisor=divisor)
    finally:
        METER.kernels.close()


def assert_right(*tensors):
    for row, tensor in zip(measure(*tensors), tensors, strict=True):
        expected = oracle.stats(tensor)
        if tensor.is_complex():  # two libraries' hypot may differ in the last bit
            for key in ("min", "max"):
                assert row[key] == pytest.approx(expected[key], rel=1e-15, nan_ok=True)
                row[key] = expected[key]
        oracle.assert_stats(row, expected, (tensor.dtype, tensor.shape))


def random_bits(dtype, size, seed):
    data = np.random.default_rng(seed).integers(0, 2 if dtype == torch.bool else 256, size * dtype.itemsize, np.uint8)
    return torch.from_numpy(data).view(dtype) if size else torch.empty(0, dtype=dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(size=SIZES, seed=SEEDS)
def test_any_bits_of_any_type(dtype, size, seed):
    assert_right(random_bits(dtype, size % 5000, seed))


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype.itemsize <= 2 and dtype != torch.bool], ids=str)
def test_every_value_of_the_narrow_types(dtype):
    every = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)
    assert_right(*every.split(1 if dtype.itemsize == 1 else 64))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@given(
    size=SIZES,
    seed=SEEDS,
    magnitudes=st.lists(st.floats(0, 1), min_size=1, max_size=3),
    offset=st.sampled_from([0, 5, -5, 1000]),
    special=st.lists(st.sampled_from([0.0, -0.0, math.nan, math.inf, -math.inf]), max_size=3),
)
def test_every_magnitude_with_special_values(dtype, size, seed, magnitudes, offset, special):
    assert_right(oracle.of_magnitudes(dtype, size, seed, magnitudes, offset, special))


@given(
    dtype=st.sampled_from([*FLOATS, torch.int8, torch.complex64, torch.complex128]),
    shape=st.lists(st.integers(1, 14), max_size=4),
    data=st.data(),
)
def test_any_strides_give_the_row_of_the_contiguous_tensor(dtype, shape, data):
    tensor = (
        random_bits(dtype, math.prod(shape), 1).reshape(shape).permute(data.draw(st.permutations(range(len(shape)))))
    )
    tensor = tensor[tuple(slice(data.draw(st.integers(0, 1)), None, data.draw(st.integers(1, 3))) for _ in shape)]
    if data.draw(st.booleans()):
        tensor = tensor.expand(3, *tensor.shape)
    assert_right(tensor)
    assert measure(tensor)[0]["checksum"] == measure(tensor.contiguous())[0]["checksum"]


@given(rows=st.integers(1, 300), width=st.integers(1, 200), stored=st.integers(0, 30), seed=SEEDS)
def test_sparse_gives_the_row_of_the_dense_tensor(rows, width, stored, seed):
    torch.manual_seed(seed)
    values = torch.randint(1, 9, (stored, width)).float()
    by_rows = torch.sparse_coo_tensor(torch.randint(rows, (1, stored)), values, (rows, width), check_invariants=True)
    dense = by_rows.to_dense()
    assert_right(by_rows, dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc(), -dense.to_sparse().abs())
    assert not by_rows.is_coalesced() or stored < 2


def test_a_sparse_tensor_larger_than_memory():
    tensor = torch.sparse_coo_tensor([[5, 999_999], [7, 3]], [3.0, 4.0], (10**6, 10**6), check_invariants=True)
    (row,) = measure(tensor)
    assert (row["numel"], row["zeros"], row["min"], row["max"], row["norm"]) == (10**12, 10**12 - 2, 0, 4, 5)


def test_lazy_views_scalars_and_channels_last():
    z = torch.randn(50, dtype=torch.complex64)
    image = torch.randn(8, 16, 7, 7).to(memory_format=torch.channels_last)
    assert_right(z.conj(), z.conj().imag, torch.tensor(2.5), torch.empty(3, 0, 2), image, image.bfloat16())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_common_types_are_read_in_place(dtype):
    tensor = torch.randn(4, 5, 6, 7).to(dtype)
    for view in (tensor, tensor[1:], tensor.permute(0, 2, 3, 1), tensor[..., ::2]):
        assert host_copy(view)[1] == view.data_ptr()


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_threads_do_not_change_the_result(dtype):
    tensors = [(torch.randn(size) + 3).to(dtype) for size in (9_000_001, 5, 0, 4_000_000)]
    tensors.append(torch.full((3_000_000,), 0.1, dtype=dtype))
    assert repr(measure(*tensors, threads=3)) == repr(measure(*tensors))
    assert_right(*tensors)


def test_a_thread_that_flushes_denormals():
    tensors = [torch.full((100,), 1e-41), torch.tensor([1e-41, 1.0] * 50), torch.full((100,), 1e-39).bfloat16()]
    torch.set_flush_denormal(True)
    try:
        rows = measure(*tensors)
    finally:
        torch.set_flush_denormal(False)
    for row, tensor in zip(rows, tensors, strict=True):
        oracle.assert_stats(row, oracle.stats(tensor))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_divisor_gives_the_row_of_the_unscaled_tensor(dtype):
    tensor = torch.randn(70, 90, dtype=dtype).t()
    oracle.assert_stats(measure(tensor, divisor=1000.0)[0], oracle.stats(tensor / 1000))


def test_the_checksum_tells_near_twins_apart():
    base = torch.randn(64, 64)
    flipped = base.clone()
    flipped.view(torch.int32)[17, 3] ^= 1
    twins = [base, -base, base.t(), base.flip(0), base.roll(2048), flipped, torch.eye(64), torch.eye(64).flip(0)]
    twins += [torch.zeros(8), -torch.zeros(8), torch.zeros(9)]
    assert len({row["checksum"] for row in measure(*twins)}) == len(twins)


def test_the_checksum_is_the_one_that_stored_runs_have():
    assert measure(torch.arange(5000.0))[0]["checksum"] == 7492060511138093608
