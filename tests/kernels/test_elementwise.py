"""Element kernels and their measures, against plain torch."""

import math

import pytest
import torch

from gradtx_kernels.ir import POINTWISE
from tests.checks import DTYPES, HALVES, assert_close
from tests.conftest import BACKENDS
from tests.kernels.launches import (
    EXACT,
    ROUNDED,
    Steps,
    check_every_operation,
    compiling,
    every_operation,
    frame_for,
    hard_pairs,
    module,
    run,
)

ORDS = [2.0, 1.0, math.inf, 3.5]


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0)


def reading(columns):
    steps = Steps()
    for column in range(columns):
        steps("read", attr=column)
    return steps


def statistics_of(x, ord):
    x = x.double().abs()
    norm = x.max() if len(x) else x.sum()
    if 0 < norm < math.inf:
        norm = norm * torch.linalg.vector_norm(x / norm, ord)
    return torch.stack([norm, x.isnan().sum(), x.isinf().sum()])


@compiling
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("words", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_operations_compute_what_torch_does(backend, dtype, words):
    """Numba has another loop for kernels with words."""
    assert set(EXACT | ROUNDED) == POINTWISE
    steps, (a, b) = reading(2), hard_pairs(dtype)
    stores = [(step, 2 + i) for i, step in enumerate(every_operation(steps))]
    if words:
        steps("bits", 0)
    results = [torch.empty_like(a) for _ in stores]
    run(backend, steps.kernel([dtype] * (2 + len(stores)), stores), [[a, b, *results]])
    check_every_operation(a, b, results)


@compiling
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_constants_and_scalars_are_rounded_once(backend, dtype):
    steps, values = Steps(), [0.1, -0.0, 1e-300, -math.inf, math.nan]
    numbers = [steps("constant", attr=repr(value)) for value in values]
    numbers.append(steps("div", steps("scalar", attr=1), numbers[0]))
    leaves = [[torch.ones(n, dtype=dtype) for _ in numbers] for n in (3, 0, 600)]
    scalars = [[9, 0.3], [9, 9], [9, 0.7]]
    run(backend, steps.kernel([dtype] * 6, zip(numbers, range(6), strict=True)), leaves, scalars)
    for row, (_, scalar) in zip(leaves, scalars, strict=True):
        expected = torch.tensor([*values, scalar], dtype=dtype)
        expected[-1] /= expected[0]
        assert_equal(torch.stack(row, 1), expected.expand(len(row[0]), -1))
        assert row[1].signbit().all()


@compiling
def test_arithmetic_is_not_contracted_or_reordered_beside_a_measure(backend):
    steps, (a, b), result = reading(2), torch.randn(2, 1500), torch.empty(1500)
    value = steps("sub", steps("add", steps("mul", 0, 1), 0), 0)
    run(backend, steps.kernel([a.dtype] * 3, [(value, 2)], [(value, 1.0)]), [[a, b, result]])
    assert_equal(result, a * b + a - a)


@compiling
@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_value_is_read_and_rounded_as_in_torch(backend, dtype):
    def convert(x, to):
        result = torch.empty_like(x, dtype=to)
        run(backend, reading(1).kernel([x.dtype, to], [(0, 1)]), [[x, result]])
        assert_equal(result, x.to(to))

    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    convert(every, torch.float32)
    ties = every[:-1].float() / 2 + every[1:].float() / 2
    convert(torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)]), dtype)


@compiling
def test_all_reads_come_before_the_writes(backend):
    a, b = torch.arange(1100.0), torch.ones(1100)
    run(backend, reading(2).kernel([a.dtype] * 2, [(1, 0), (0, 1)]), [[a, b]])
    assert (a.tolist(), b.tolist()) == ([1] * 1100, list(range(1100)))


@compiling
@pytest.mark.parametrize("dtype", DTYPES)
def test_kernels_stay_between_guard_bytes(backend, dtype):
    steps = reading(2)
    kernel = steps.kernel([dtype] * 2, [(steps("sub", 1, steps("add", 0, 0)), 1)])
    sizes = [0, 1, 7, 511, 512, 513, 1025, 1024, module(backend).block(kernel) + 3]
    memory = torch.full((2, len(sizes), max(sizes) + 29), math.nan, dtype=dtype)
    leaves = [
        [memory[c, i, 8 + i * (c + 1) % 7 :][:n].normal_() for c in (0, 1)]
        for i, n in enumerate(sizes)
    ]
    expected = memory.clone()
    for read, written in leaves:
        place = expected.view(-1)[written.storage_offset() :][: len(written)]
        place.copy_(written.double() - 2 * read.double())
    run(backend, kernel, leaves)
    assert_equal(memory, expected)


@compiling
def test_a_guard_of_zero_leaves_a_leaf_alone(backend):
    steps, leaves = reading(1), [[torch.ones(9)] for _ in range(4)]
    kernel = steps.kernel([torch.float32], [(steps("neg", 0), 0)], guard=0)
    run(backend, kernel, leaves, [[1], [0], [1e-300], [-0.0]])
    assert [x.sum().item() for (x,) in leaves] == [-9, 9, -9, 9]


@compiling
def test_a_null_column_is_zeros(backend):
    steps = reading(2)
    kernel = steps.kernel([torch.float64] * 2, [(steps("sub", 1, 0), 1)])
    long, short, one = (torch.ones(n).double() for n in (module(backend).block(kernel) + 9, 3, 3))
    run(backend, kernel, [[None, long], [one, short]])
    assert (long == 1).all() and not short.any()


@compiling
def test_leaves_without_elements_need_no_work(backend):
    kernel = reading(1).kernel([torch.float32], measures=[(0, 2.0)])
    assert not run(backend, kernel, [[torch.ones(0)]] * 2).any()


@compiling
@pytest.mark.parametrize("dtype", DTYPES)
def test_measures_beside_a_store(backend, dtype):
    steps, info = reading(1), torch.finfo(dtype)
    value = steps("mul", 0, steps("scalar", attr=0))
    kernel = steps.kernel([dtype] * 2, [(value, 1)], [(value, ord) for ord in ORDS])
    x = torch.randn(module(backend).block(kernel) + 70, dtype=dtype)
    faults = [[math.inf, 1, -math.inf], [math.nan, math.inf, 2], [0, 0, -math.nan]]
    inputs = [x, x[:0], x[:600] * 0, x[:9] * info.tiny, x[:9] * (info.max / 64)]
    inputs += [torch.cat([x[:600], torch.tensor(f, dtype=dtype)]) for f in faults]
    leaves = [[x, torch.empty_like(x)] for x in inputs]
    found = run(backend, kernel, leaves, [[-2.0]] * len(leaves))
    for ord, table in zip(ORDS, found, strict=True):
        expected = torch.stack([statistics_of(-2 * x.double(), ord) for x in inputs])
        assert_close(table, expected, 1e-13 if dtype == torch.float64 else 1e-6)
    for x, result in leaves:
        assert_equal(result, -2 * x)


@compiling
def test_what_lies_past_a_leaf_is_not_measured(backend):
    steps, x = reading(1), torch.tensor([2.0, 4.0, 4.0, 0.0])
    one = steps("constant", attr="1.0")
    kernel = steps.kernel([x.dtype], measures=[(steps("div", one, 0), 1.0), (one, 2.0)])
    found = run(backend, kernel, [[x[:3]], [x]])
    assert found.tolist() == [[[1, 0, 0], [math.inf, 0, 1]], [[math.sqrt(3), 0, 0], [2, 0, 0]]]


@compiling
@pytest.mark.parametrize("n", [13, 24, 2100])
def test_measures_do_not_depend_on_the_address(backend, n):
    kernel = reading(1).kernel([torch.float32] * 2, [(0, 1)], [(0, 2.0)])
    x, leaves = torch.randn(n), []
    for shift, gap in [(0, 0), (0, 4096 - n), (1, 0), (3, 3)]:
        memory = torch.empty(2 * n + 4096)[shift:]
        leaves.append([memory[:n].copy_(x), memory[n + gap :][:n]])
    assert len(run(backend, kernel, leaves)[0, :, 0].unique()) == 1


@compiling
def test_a_frame_starts_at_zero_and_follows_its_head(backend):
    frame = frame_for(backend, [], [1.5], workspace=2)
    assert frame.head[0] == frame.memory.data_ptr() and frame.memory[2:].tolist() == [1.5, 0, 0]
    frame.head[2:].view("float64")[0] = 2.5
    frame.upload()
    assert frame.memory[2:].tolist() == [2.5, 0, 0]


@pytest.mark.parametrize("backend", BACKENDS[2:], indirect=True)
def test_a_head_is_uploaded_if_it_changed_or_a_capture_begins(backend, monkeypatch):
    frame = frame_for(backend, [], [1.5])
    frame.memory[2] = 0
    frame.upload()
    assert frame.memory[2] == 0
    monkeypatch.setattr("gradtx_kernels.dispatch.capturing", lambda device: True)
    for _ in range(32):
        frame.forget()
        frame.upload()
    assert frame.memory[2] == 1.5
    frame.head[2] = 0
    with pytest.raises(RuntimeError, match="CUDA graph"):
        frame.upload()
