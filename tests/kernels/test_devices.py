"""The property suite on each back end for devices. TRAINPROBE_TEST_DEVICE=cuda runs it on a real one."""

import contextlib
import math
import os

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from meter import Meter

import trainprobe
from trainprobe.adapters.common import devices
from trainprobe.adapters.torch import _compat
from trainprobe.core.shards import WHOLE_TENSOR_POSITION, Shard
from trainprobe.core.source import Signal
from trainprobe.kernels.device import check, other_types, portable
from trainprobe.kernels.device.channel import Channel

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:ComplexHalf", "ignore::DeprecationWarning")
DEVICE = os.environ.get("TRAINPROBE_TEST_DEVICE", "cpu")
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
SIZES = st.sampled_from([0, 1, 17, 2047, 2048, 2049, 4096, 4097]) | st.integers(0, 12_000)
SEEDS = st.integers(0, 2**32 - 1)
FEW = settings(max_examples=25)


class Way(Meter):
    def __init__(self, framework, way):
        super().__init__(framework, way, DEVICE)

    def assert_right(self, *tensors):
        for row, tensor in zip(self.rows(*tensors), tensors, strict=True):
            oracle.assert_stats(row, oracle.stats(tensor), (tensor.dtype, tensor.shape))


WAYS = ["torch portable", "torch portable in floats", "torch triton", "torch triton-ascend", "mindspore portable"]


@pytest.fixture(scope="module", params=WAYS)
def way(request):
    if DEVICE != "cpu" and "mindspore" in request.param:
        pytest.skip("the device is PyTorch's")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "_choices", {})
        patch.setattr(_compat, "cpu_multiplies_int8", lambda: True)
        if "floats" in request.param:  # as on Ascend
            patch.setattr(_compat, "has_int8_product", lambda device: False)
        made = Way(*request.param.split()[:2])
        assert made.backend.name == request.param.split()[1]
        yield made


def random_bits(dtype, size, seed):
    data = np.random.default_rng(seed).integers(0, 2 if dtype == torch.bool else 256, size * dtype.itemsize, np.uint8)
    return torch.from_numpy(data).view(dtype) if size else torch.empty(0, dtype=dtype)


@FEW
@given(
    kinds=st.lists(st.tuples(st.sampled_from([*FLOATS, torch.float64, torch.int64, torch.bool]), SIZES), max_size=4),
    seed=SEEDS,
)
def test_any_bits_in_a_list_of_any_types(way, kinds, seed):
    way.assert_right(*(random_bits(dtype, size, seed) for dtype, size in kinds))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@FEW
@given(
    size=SIZES,
    seed=SEEDS,
    magnitudes=st.lists(st.floats(0, 1), min_size=1, max_size=3),
    offset=st.sampled_from([0, 5, -5, 1000]),
    special=st.lists(st.sampled_from([0.0, -0.0, math.nan, math.inf, -math.inf]), max_size=3),
)
def test_every_magnitude_with_special_values(way, dtype, size, seed, magnitudes, offset, special):
    if way.framework == "mindspore":  # its worker threads flush denormals to zero
        magnitudes = [max(share, 0.2) for share in magnitudes]
    way.assert_right(oracle.of_magnitudes(dtype, size, seed, magnitudes, offset, special))


def test_strides_scalars_and_more_than_one_matrix(way, monkeypatch):
    monkeypatch.setattr(way.backend.arrays, "matrix_size", 3 * 4096)
    image = torch.randn(8, 16, 7, 7).to(memory_format=torch.channels_last)
    way.assert_right(image, torch.tensor(2.5), torch.randn(70_001) + 3, image.bfloat16()[1:, ::2], torch.ones(9)[1:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_a_divisor(way, dtype):
    tensor = torch.randn(70, 90).to(dtype)
    oracle.assert_stats(way.rows(tensor, divisor=1024.0)[0], oracle.stats(tensor / 1024))


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.bool, torch.int16, torch.int32, torch.int64, torch.float8_e5m2], ids=str
)
@pytest.mark.slow
def test_large_integers_stay_on_the_device(way, dtype, monkeypatch):
    if way.framework == "mindspore" and dtype == torch.float8_e5m2:
        dtype = torch.uint8
    monkeypatch.setattr(other_types, "CHUNK", 12_000)
    monkeypatch.setattr(other_types, "LEAST", 1 << 14)
    tensors = [random_bits(dtype, size, size) for size in (16_385, 20_000)]
    way.kernels.seal()
    way.read(tensors)
    assert sum(copy.size for copy in way.kernels.seal()) < 8000
    way.assert_right(*tensors)
    host = Way("torch", "host")
    moved = [torch.cat([tensor[:9000], tensor[:-9000]]) for tensor in tensors]
    got, expected = (meter.signal(Signal.UPDATE, tensors, moved) for meter in (way, host))
    np.testing.assert_allclose(got, expected, 1e-6)


@pytest.mark.parametrize("cut", [16_388, 16_389])
def test_the_checksums_of_large_integer_shards_add_up(way, cut, monkeypatch):
    monkeypatch.setattr(other_types, "LEAST", 1 << 14)
    whole, total = random_bits(torch.int8, 33_003, 0), 0
    for first, part in zip((0, cut), whole.tensor_split([cut]), strict=True):
        position = np.array([[*Shard.whole(whole.shape).cut(first, len(part), "").position, len(part)]]).T
        total += int(way.rows(part, shards=position)[0]["checksum"])
    assert total % 2**64 == oracle.stats(whole)["checksum"] % 2**64


def assert_shards_add_up(way, dtype, shape, data):
    whole, axis = random_bits(dtype, math.prod(shape), 0).reshape(shape), data.draw(st.integers(0, 2))
    cut, total = data.draw(st.integers(1, shape[axis] - 1)), 0
    for start, box in zip((0, cut), whole.tensor_split([cut], axis), strict=True):
        shard = Shard(None, tuple(shape), tuple(start * (d == axis) for d in range(3)), tuple(box.shape))
        middle = data.draw(st.integers(0, box.numel()))
        for first, part in zip((0, middle), box.flatten().tensor_split([middle]), strict=True):
            position = np.array([[*shard.cut(first, len(part), "").position, len(part)]]).T
            total += int(way.rows(part.clone(), shards=position)[0]["checksum"])
    assert total % 2**64 == oracle.stats(whole)["checksum"] % 2**64


SHAPES = st.tuples(st.integers(2, 3), st.integers(2, 3), st.integers(2, 2500))


@settings(max_examples=12)
@given(dtype=st.sampled_from(FLOATS), shape=SHAPES, data=st.data())
@pytest.mark.slow
def test_the_checksums_of_shards_add_up(way, dtype, shape, data):
    assert_shards_add_up(way, dtype, shape, data)


@given(dtype=st.sampled_from([*FLOATS, torch.float64, torch.int8]), shape=SHAPES, data=st.data())
def test_they_do_on_the_host_too(dtype, shape, data):
    assert_shards_add_up(Way("torch", "host"), dtype, shape, data)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=str)
@pytest.mark.parametrize(("power", "special"), [(-3, [0.0]), (3, [math.nan, math.inf])])
def test_signals_are_the_hosts(way, dtype, power, special):
    torch.manual_seed(0)
    scale = 10.0 ** (power if dtype == torch.float16 else 6 * power)
    before, after, g, m, v = ([(torch.randn(size) * scale).to(dtype) for size in (5, 0, 4999)] for _ in range(5))
    for tensors in (after, g):
        tensors[0][: len(special)] = torch.tensor(special)
    cases = {Signal.UPDATE: (before, after), Signal.AGREEMENT: (g, m), Signal.ADAM: (g, m, [*map(torch.abs, v)])}
    for signal, lists in cases.items():
        got, expected = (meter.signal(signal, *lists) for meter in (way, Way("torch", "host")))
        np.testing.assert_allclose(got, expected, 1e-5, err_msg=signal.name)


def test_a_wrong_back_end_is_passed_over_with_a_warning(monkeypatch):
    monkeypatch.setattr(devices, "_choices", {})
    monkeypatch.setattr(portable, "LARGEST", 0.0)  # as a device would whose `nan_to_num` ignored its arguments
    with pytest.warns(trainprobe.RecordingWarning, match="failed its check.*copied to the host"):
        Way("torch", "portable").assert_right(-torch.rand(50))


@pytest.mark.skipif(DEVICE != "cpu", reason="the device is PyTorch's")
def test_mindspores_tensors_go_through_the_same_fused_kernel():
    way = Way("mindspore", "triton-ascend")
    assert way.backend.name == "triton-ascend"
    way.assert_right(random_bits(torch.float32, 9000, 0), torch.ones(0), torch.randn(30, 7))


def test_the_fuller_check(way):
    assert check.faults(way.backend, "bfloat16", DEVICE != "cpu") == []


def test_the_portable_paths_launches_follow_bytes_and_it_has_no_wide_arithmetic(monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Launches(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            made.extend([result] * (not func.is_view))
            return result

    backend, counts = Way("torch", "portable").backend, []
    for count in (2, 12):
        cases = [("", np.ones(1000, np.int32), WHOLE_TENSOR_POSITION)] * count
        made, uploaded = [], check.Uploaded(backend, cases, "float32", Channel(backend.arrays))
        uploaded.read()
        with monkeypatch.context() as patch, Launches():
            patch.setattr(_compat, "without_dispatch_modes", contextlib.nullcontext)
            uploaded.read()
        counts.append(len(made))
    assert 0 < counts[0] == counts[1] < 40
    assert max(one.itemsize for one in made) == 4
