"""Kernels on numbers and vectors, against plain torch."""

import math

import pytest
import torch

from gradtx_kernels.kernel import Cell, ScalarKernel
from tests.kernels.launches import (
    Steps,
    check_every_operation,
    compiling,
    every_operation,
    frame_for,
    hard_pairs,
    module,
)

pytestmark = compiling


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


def load(steps, *cell):
    return steps("load", attr=Cell(*cell), length=Cell(*cell).length)


def launch_for(backend, steps, stores, frame):
    return module(backend).scalars(ScalarKernel(tuple(steps), tuple(stores)), frame)


@pytest.mark.parametrize("vectors", [True, False])
def test_operations_compute_what_torch_does(backend, vectors):
    pairs = hard_pairs(torch.float64)
    pairs = pairs if vectors else pairs[:, ::97].contiguous()
    steps, count = Steps(), pairs.shape[1]
    length = count if vectors else None
    load(steps, 2, 0, length), load(steps, 2, count, length)
    stores = [(s, Cell(3, i * count, length)) for i, s in enumerate(every_operation(steps, length))]
    results = pairs.new_empty(len(stores), count)
    frame = frame_for(backend, [pairs, results])
    launch = launch_for(backend, steps, stores, frame)
    for i in range(1 if vectors else count):
        frame.head[2:] = pairs[:, i].data_ptr(), results[:, i].data_ptr()
        frame.upload()
        launch()
    check_every_operation(*pairs, results)


def test_constants_are_exact_and_numbers_are_broadcast(backend):
    steps, values = Steps(), [0.1, 1 - 2**-53, 5e-324, -0.0, -math.inf, math.nan]
    stores = [(steps("constant", attr=repr(v)), Cell(0, 2 + i)) for i, v in enumerate(values)]
    frame = frame_for(backend, [], workspace=307)
    launch_for(backend, steps, [*stores, (0, Cell(0, 8, 300)), (0, Cell(0, 308, 0))], frame)()
    assert repr(frame.memory[2:].tolist()) == repr([*values, *[0.1] * 300, 0.0])


@pytest.mark.parametrize("ord", [1.0, 2.0, 3.5, math.inf])
def test_norms_neither_overflow_nor_drop_a_nan(backend, ord):
    steps, x = Steps(), torch.randn(300, dtype=torch.float64)
    values, results = torch.empty_like(x), x.new_ones(4)
    vector, empty = load(steps, 2, 0, 300), load(steps, 2, 0, 0)
    numbers = [steps("norm", v, attr=ord) for v in (vector, steps("neg", vector, length=300))]
    numbers += [steps("norm", empty, attr=ord), steps("sum", empty)]
    stores = [(step, Cell(3, i)) for i, step in enumerate(numbers)]
    launch = launch_for(backend, steps, stores, frame_for(backend, [values, results]))
    norm = torch.linalg.vector_norm(x, ord).item()
    cases = [(x * scale, norm * scale) for scale in (1, 0, 1e300, 1e-300, math.inf)]
    cases.append((torch.cat([doubles([math.nan, math.inf]), x[2:]]), math.nan))
    for given, expected in cases:
        values.copy_(given)
        launch()
        expected = doubles([expected, expected, 0, 0])
        torch.testing.assert_close(results, expected, rtol=1e-14, atol=0, equal_nan=True)


def test_reductions_feed_vectors_that_feed_reductions(backend):
    steps, x = Steps(), torch.arange(700.0).double()
    vector, scale = load(steps, 2, 0, 700), load(steps, 0, 3)
    shifted = steps("sub", vector, steps("mul", steps("sum", vector), scale), length=700)
    total = steps("sum", steps("mul", shifted, shifted, length=700))
    expected, frame = x - x.sum() / 2, frame_for(backend, [x], [0.5], workspace=1)
    launch_for(backend, steps, [(shifted, Cell(2, 0, 700)), (total, Cell(0, 4))], frame)()
    assert torch.equal(x, expected) and frame.memory[4] == expected.square().sum()


def test_all_loads_come_before_the_stores(backend):
    steps, x = Steps(), torch.randn(600, dtype=torch.float64)
    positions, few, pair = torch.randperm(600), x.new_zeros(5), doubles([1, 2])
    mixed = steps("take", attr=(Cell(2, 0, 600), Cell(3, 0, 600)), length=600)
    some = steps("take", attr=(Cell(2, 0, 600), Cell(3, 7, 5)), length=5)
    stores = [(mixed, Cell(2, 0, 600)), (some, Cell(4, 0, 5))]
    stores += [(load(steps, 5, 0), Cell(5, 1)), (load(steps, 5, 1), Cell(5, 0))]
    expected, places = x[positions], positions.double()
    launch_for(backend, steps, stores, frame_for(backend, [x, places, few, pair]))()
    assert torch.equal(x, expected) and torch.equal(few, expected[7:12])
    assert pair.tolist() == [2, 1]
