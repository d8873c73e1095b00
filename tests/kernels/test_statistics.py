import math

import pytest
import torch

from gradtx_kernels.packing import Packing
from gradtx_kernels.statistics import statistics
from tests.checks import DTYPES, assert_close, assert_same_bits
from tests.kernels.launches import compiling

# Every tile, run and block length of the three back ends.
EDGES = [n + d for n in (512, 1024, 2048, 1 << 14, 1 << 16, 1 << 18) for d in (-1, 0, 1)]


def exact(leaves, ord):
    return torch.stack(
        [
            torch.linalg.vector_norm(torch.cat([x.double().flatten(), torch.zeros(1)]), ord)
            for x in leaves
        ]
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_lengths_around_each_block_size(backend, dtype):
    leaves = [torch.randn(n).to(dtype) for n in (0, 1, *EDGES)]
    for leaf in leaves[1:]:
        leaf[-1] = 50  # So that losing the last element shows.
    table = statistics(leaves)
    assert table.dtype == torch.float64
    assert_close(table[0], exact(leaves, 2))
    assert not table[1:].any()


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ord", [1, 1.5, 3, math.inf])
def test_orders(backend, dtype, ord):
    leaves = [torch.randn(n).to(dtype) for n in (0, 3, 2049, 17000)] + [torch.zeros(5, dtype=dtype)]
    assert_close(statistics(leaves, ord)[0], exact(leaves, ord))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ord", [1, 2, 3, math.inf])
def test_faults_are_counted_by_leaf(backend, dtype, ord):
    leaves = [torch.randn(n).to(dtype) for n in (70000, 9, 9)]
    leaves[0][[0, 20000, 69999]] = math.nan
    leaves[0][[5, 66000]] = -math.inf
    leaves[2][8] = math.inf
    norms, nans, infs = statistics(leaves, ord)
    assert (nans.tolist(), infs.tolist()) == ([3, 0, 0], [2, 0, 1])
    assert_close(norms, exact(leaves, ord))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ord", [1, 2, 400, math.inf])
def test_the_ends_of_each_range(backend, dtype, ord):
    info = torch.finfo(dtype)
    units = [2.0 ** (math.frexp(info.max)[1] - 4), info.tiny]
    leaves = [torch.tensor([3 * unit, -4 * unit], dtype=dtype) for unit in units]
    shape = torch.linalg.vector_norm(torch.tensor([0.75, 1.0], dtype=torch.float64), ord) * 4
    table = statistics(leaves, ord)
    assert_close(table[0], shape * torch.tensor(units, dtype=torch.float64))
    assert not table[1:].any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_odd_layouts(backend, dtype):
    base = torch.randn(4, 6, 10, 12).to(dtype)
    leaves = [
        base.mT,
        base.to(memory_format=torch.channels_last),
        base[:, ::2, 1:],
        base.flatten()[1:],
        base[0, 0, 0, 0].expand(7, 3),
        base[0, 0, 0, 0],
        base[:0],
    ]
    assert_close(statistics(leaves)[0], exact(leaves, 2))


def test_packed_leaves_measure_as_separate_ones(backend):
    leaves = [torch.randn(n) for n in (5, 0, 3000, 17)]
    packing = Packing.plan([5, 0, 3000, 17], 100)
    chunks = packing.pack(leaves)
    assert len(chunks) == 3
    assert_same_bits(statistics(packing.unpack(chunks)), statistics(leaves))


def test_bits_depend_on_neither_address_nor_threads(backend):
    values = torch.randn(200_001)
    shifted = torch.cat([values[:1], values])[1:]
    first, threads = statistics([values]), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert_same_bits(statistics([shifted]), first)
    finally:
        torch.set_num_threads(threads)


@compiling
def test_unsafe_columns_are_refused(backend):
    leaves = [torch.ones(8), torch.ones(8)]
    statistics(leaves)  # Its launches must not be taken for the next ones.
    for other in (leaves[1].half(), leaves[1].to("meta"), leaves[1].to_sparse()):
        with pytest.raises(ValueError, match="dense tensors of one device and dtype"):
            statistics([leaves[0], other])
    assert statistics([leaves[0], leaves[1][:4]], 1)[0].tolist() == [8, 4]


@compiling
def test_freed_memory_is_refused(backend):
    freed = torch.ones(8)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        statistics([freed])
