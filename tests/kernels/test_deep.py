import numpy as np
import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from meter import Meter
from torch_runs import loss_of, mlp

import trainprobe
from trainprobe.core.schema.details import HistogramRow
from trainprobe.kernels.cpu.host import count_labels

pytestmark = pytest.mark.usefixtures("host_kernels")
METER = Meter()
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.float8_e5m2]


def table(*tensors):
    ((_, (made,)),) = METER.reader.on_host(tensors)
    return made


def spectra(matrices, widths):
    return list(METER.kernels.spectra(table(*matrices), widths))


def assert_counted(tensor):
    (row,) = [row for _, (made,) in METER.reader.on_host([tensor]) for row in METER.kernels.histograms(made, 1.0)]
    oracle.assert_histogram(HistogramRow(0, "", "", *row)._asdict(), oracle.contents(tensor)[0])


@settings(max_examples=60)
@given(st.sampled_from(FLOATS), st.integers(0, 3000), st.integers(0, 99))
def test_any_bits(dtype, size, seed):
    data = np.random.default_rng(seed).integers(0, 256, (size + 1) * dtype.itemsize, np.uint8)
    tensor = torch.from_numpy(data).view(dtype)[:size]
    assert_counted(tensor)
    assert_counted(tensor[::3])
    if size:
        assert METER.reader.stats_of(tensor).tolist() == METER.read([tensor])[1][:, 0].tolist()


def test_the_edges_of_the_narrow_types_and_a_sparse_tensor():
    edges = torch.tensor([2.0**-25, 2.0**-10, 2.0**-17, 65520, 464, 61440])
    assert_counted(torch.cat([edges, edges.nextafter(edges * 0), -edges.nextafter(edges * 2)]))
    assert_counted(torch.sparse_coo_tensor([[3, 900]], torch.randn(2, 5), (2000, 5), check_invariants=True))


@settings(max_examples=60)
@given(st.sampled_from(FLOATS[:4]), st.integers(1, 200), st.integers(1, 600), st.integers(1, 300), st.integers(-3, 2))
def test_the_top_singular_value(dtype, rows, columns, rank, magnitude):
    torch.manual_seed(rows)
    matrix = (torch.randn(rows, rank) @ torch.randn(rank, columns) / rank * 10.0**magnitude).to(dtype)
    values = np.linalg.svd(matrix.double().numpy(), compute_uv=False)
    expected = pytest.approx((values[0], (values**2).sum() / values[0] ** 2), rel=1e-3)
    assert spectra([matrix, matrix.T], [columns, rows]) == [expected] * 2


def test_matrices_with_no_spectrum_or_a_flat_one():
    matrices = torch.zeros(3, 3), torch.full((3, 3), torch.nan), 1e30 * torch.eye(3)
    expected = [(0.0, None), (None, None), pytest.approx((1e30, 3))]
    assert spectra(matrices, [3] * 3) == expected


@given(st.lists(st.integers(-2, 9), max_size=60), st.sampled_from([None, -1, 0]))
def test_the_counts_of_labels(labels, ignored):
    counted = np.array([label for label in labels if label != ignored], np.int64)
    counts = np.bincount(counted[(counted >= 0) & (counted < 8)], minlength=1)
    shares = counts[counts > 0] / max(len(counted), 1)
    bad = next((i for i, label in enumerate(labels) if label != ignored and not 0 <= label < 8), -1)
    extremes = (counted.min(), counted.max()) if len(counted) else (0, 0)
    wanted = len(counted), len(shares), counts.argmax(), counts.max(), -(shares * np.log(shares)).sum(), *extremes, bad
    for _ in range(2):
        assert count_labels(np.array(labels, np.int32), ignored, 8) == pytest.approx(wanted)


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_the_rows_of_a_run(out, kind):
    model, expected = mlp(), {}
    optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)
    with trainprobe.attach(model, optimizer, out=out, format=kind, monitors=["histogram", "spectral"], start=1):
        for _ in range(2):
            loss_of(model).backward()
            optimizer.step()
    for name, p in model.named_parameters():
        m, v = (optimizer.state[p][key].double() / (1 - b**2) for key, b in (("exp_avg", 0.9), ("exp_avg_sq", 0.999)))
        scopes = {"grad": p.grad, "param_post": p, "adam_update": m / (v.sqrt() + 1e-3), "adam_ratio": m / v.sqrt()}
        expected |= {(name, scope): oracle.contents(tensor)[0] for scope, tensor in scopes.items()}
    run = trainprobe.load(out)
    rows = run.histograms().to_dict("records")
    assert sorted((row["name"], row["scope"]) for row in rows) == sorted(expected)
    for row in rows:
        oracle.assert_histogram(row, expected[row["name"], row["scope"]])
    tops = [np.linalg.norm(model[layer].weight.detach().double().numpy(), 2) for layer in (0, 3)]
    assert run.spectra().top_singular_value.tolist() == pytest.approx(tops, rel=1e-5)
    assert run.stats().empty
