"""The RMS of rows, columns and other units, against plain torch."""

import math

import numpy as np
import pytest
import torch

from gradtx_kernels.backend import Units
from gradtx_kernels.kernel import name_of
from tests.kernels.launches import compiling, frame_for, module

# A shape of four dims, and the two that number the units.
LEAVES = [
    ((1, 70, 1, 37), (0, 1)),
    ((1, 37, 1, 70), (2, 3)),
    ((3, 5, 7, 11), (1, 3)),
    ((3, 5, 7, 11), (0, 2)),
    ((1, 1, 1, 1), (0, 1)),
    ((1, 0, 1, 4), (0, 1)),
    ((1, 4, 1, 0), (0, 1)),
]


@compiling
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.float32, torch.float32),
        (torch.bfloat16, torch.float64),
        (torch.float16, torch.bfloat16),
        (torch.float64, torch.float16),
    ],
)
def test_each_element_gets_the_rms_of_its_unit(backend, source, target):
    size = max(math.prod(shape) for shape, _ in LEAVES) + 9
    values = torch.randn(len(LEAVES), size, dtype=source)
    if source == torch.float32:
        values *= 1e30  # Squares that float32 cannot hold.
    results = torch.full(values.shape, math.nan, dtype=target)
    expected, rows = results.clone(), []
    for i, (shape, kept) in enumerate(LEAVES):
        x, y = (t[i, k:][: math.prod(shape)].view(shape) for t, k in [(values, 3), (expected, 5)])
        summed, null = [d for d in range(4) if d not in kept], i == 3
        y.copy_(x.double().square().mean(summed, keepdim=True).sqrt() * (not null))
        dims = [n for d in (*kept, *summed) for n in (shape[d], x.stride(d))]
        rows.append([4 if null else 2, 3, x.storage_offset(), y.storage_offset(), *dims])
    units = Units(*np.split(np.array(rows), [2, 4, 8], axis=1))
    frame = frame_for(backend, [values, results, None])
    module(backend).unit_rms([name_of(source), name_of(target)], units, frame)()
    rtol = max(torch.finfo(target).eps, 1e-14)
    torch.testing.assert_close(results, expected, rtol=rtol, atol=0, equal_nan=True)
