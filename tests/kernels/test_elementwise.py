import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradtx_kernels import Blank, Leaves, Packing, evaluate, read, statistics
from tests.checks import DTYPES, HALVES, assert_close, assert_same_bits
from tests.properties import quick

RULES = {
    "arithmetic": lambda a, b, s: (a + 1) * s - (2 - b) / (3 + a * a) + 1 / (b * b + 1) + -a,
    "roots": lambda a, b, s: a.abs().sqrt() + (b.square() + s).rsqrt() + abs(a) ** -0.5 * b**3,
    "choices": lambda a, b, s: torch.where(
        (a > 0) & (b <= s) | (a == b), a.sign(), torch.lerp(a, b, s)
    ),
    "bounds": lambda a, b, s: torch.maximum(a, b) + a.minimum(s) + b.clamp(-0.5, 0.25) * (a != b),
    "constants": lambda a, b, s: a.where(a > 0, math.nan).where(b > 0, -math.inf) + 1e-30,
    "unfused": lambda a, b, s: torch.tanh(a) + b.exp() + s**a + a.abs() ** 1.7,
}


def compute(value, like, dtype=None):
    wide = torch.promote_types(like.dtype, torch.float32)
    return evaluate([(value, Blank(like, dtype or like.dtype))], wide, like.device)[0].tensors


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", RULES)
def test_expressions_compute_what_torch_does(backend, name, dtype):
    a, b = (Leaves([torch.randn(n, dtype=dtype) for n in (0, 7, 1025, 8193)]) for _ in range(2))
    a.tensors[1][:3] = torch.tensor([math.inf, 0.0, b.tensors[1][2]])
    b.tensors[1][4] = math.nan
    scalar = torch.tensor(0.3, dtype=torch.float64)
    results = compute(RULES[name](read(a), read(b), scalar), a)
    tolerance = 16 * torch.finfo(dtype).eps
    for x, y, result in zip(a.tensors, b.tensors, results, strict=True):
        assert_close(result, RULES[name](x, y, scalar.to(dtype)), tolerance, tolerance)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_value_is_read_and_rounded_as_in_torch(backend, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    column = Leaves([every])
    assert_close(compute(read(column), column, torch.float32)[0], every.float(), rtol=0)
    ties = (every[:-1].float() / 2 + every[1:].float() / 2).float()
    wide = Leaves([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    for result, value in zip(compute(read(wide), wide, dtype), wide.tensors, strict=True):
        assert_close(result, value.to(dtype), rtol=0)


def test_all_reads_come_before_the_writes(backend):
    a, b = Leaves([torch.arange(5.0)]), Leaves([torch.ones(5)])
    version = a.tensors[0]._version
    evaluate([(read(b), a), (read(a), b)], torch.float32, a.device)
    assert (a.tensors[0].tolist(), b.tensors[0].tolist()) == ([1] * 5, [0, 1, 2, 3, 4])
    assert a.tensors[0]._version > version


def test_gaps_in_fresh_chunks_are_zero(backend):
    a = Leaves([torch.ones(3), torch.ones(2)])
    torch.full((16,), math.nan)  # Leaves NaN in memory that is likely to be reused.
    (packed,) = evaluate(
        [(read(a) + 1, Blank(Packing.plan(a.sizes, 99), a.dtype))], a.dtype, a.device
    )
    assert packed.tensors[0].tolist() == [2] * 3 + [0] * 5 + [2] * 2 + [0] * 6


def test_columns_of_other_sizes_are_refused(backend):
    a, b = Leaves([torch.ones(3)]), Leaves([torch.ones(4)])
    with pytest.raises(ValueError, match="equal sizes"):
        evaluate([(read(a), b)], torch.float32, a.device)


_VIEWS = st.tuples(
    st.sampled_from([0, 1, 7, 255, 1023, 1024, 1025, 4099]),
    st.integers(1, 3),
    st.integers(0, 9),
    st.sampled_from(["plain", "transposed", "strided"]),
)


def _guarded(views, dtype):
    """Leaves that are views into NaN, and a mask of what lies between them."""
    memory = torch.full(
        (sum(2 * r * c + gap + 16 for r, c, gap, _ in views),), math.nan, dtype=dtype
    )
    leaves, at = [], 0
    for rows, columns, gap, kind in views:
        strides = {
            "plain": (columns, 1),
            "transposed": (1, max(rows, 1)),
            "strided": (2 * columns, 2),
        }
        leaves.append(memory.as_strided((rows, columns), strides[kind], at + gap + 8))
        leaves[-1].copy_(torch.randn(rows, columns))
        at += 2 * rows * columns + gap + 16
    return memory, memory.isnan(), leaves


@quick(25)
@given(
    views=st.lists(_VIEWS, min_size=1, max_size=4), dtype=st.sampled_from(DTYPES), data=st.data()
)
def test_kernels_stay_between_guard_bytes(backend, views, dtype, data):
    kinds = st.sampled_from(["plain", "transposed"])
    others = [(r, c, data.draw(st.integers(0, 9)), data.draw(kinds)) for r, c, _, _ in views]
    (source, _, reads), (memory, guards, writes) = _guarded(others, dtype), _guarded(views, dtype)
    table = statistics(Leaves(writes))
    assert not table[1:].any()
    assert_close(table[0], torch.stack([leaf.double().norm() for leaf in writes]))

    wide, before = torch.promote_types(dtype, torch.float32), source.clone()
    expected = [(w.to(wide) - 2 * r.to(wide)).to(dtype) for r, w in zip(reads, writes, strict=True)]
    target = Leaves(writes)
    evaluate([(read(target) - 2 * read(Leaves(reads)), target)], wide, target.device)
    assert_same_bits(writes, expected)
    assert torch.equal(memory.isnan(), guards)
    assert_same_bits(source, before)
