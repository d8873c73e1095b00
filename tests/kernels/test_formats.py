"""Storage formats on each back end, against their definitions in float64."""

import math

import pytest
import torch

from gradtx_kernels import ir
from gradtx_kernels.formats import Bfloat16, Logarithmic, Remainder
from gradtx_kernels.kernel import SCALES, Kernel, Step, lower, name_of
from gradtx_kernels.torch_backend.formats import decode, encode
from gradtx_kernels.words import Word
from tests.checks import assert_close, assert_same_bits
from tests.kernels.launches import compiling, run

EACH = ir.Elements(0)


def blank(format, n):
    return [torch.zeros(-(-n // part.span), dtype=part.dtype) for part in format.parts]


def stored(format, x):
    parts = blank(format, len(x))
    encode(format, x, parts)
    return parts


def hard_values():
    """Spans with and without signs, of many ranges, then zeros, extremes, NaNs and a short one."""
    spans = torch.randn(40, 32) * 2.0 ** torch.randint(-90, 90, (40, 1))
    spans *= 2.0 ** (torch.rand(40, 32) * -torch.arange(40)[:, None])
    spans[::2].abs_()
    spans[:, 5], spans[3], spans[4] = 0, 0, 1e-39
    spans[5, 0], spans[6, 0], spans[8, 1] = -math.inf, math.inf, 3e38
    spans[7, :2] = torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    return spans.view(-1)[:-13].clone()


def on_the_grid(x):
    """The definition: the nearest float with 3 bits of fraction, within range of its span."""
    found = []
    for span in x.double().split(32):
        power = span.abs().log2().floor().clamp(min=-126)
        level = (span.abs() / 2 ** (power - 3) + 0.5).floor() + 8 * (power + 126)
        signed = bool(span.signbit().any())
        base = max(level.max().item() - (127 if signed else 255), 0)
        level = level.where((level > base) | (level == 0), 0 if signed else base + 1)
        power = (level // 8).clamp(min=1) - 127
        found.append(span.sign() * (level - 8 * (power + 126)) * 2 ** (power - 3))
    return torch.cat(found)


def test_eight_bits_hold_the_nearest_value_on_their_grid():
    x = hard_values()
    found = decode(Logarithmic(), stored(Logarithmic(), x))
    plain = torch.cat([span.isfinite().all().expand(len(span)) for span in x.split(32)])
    assert_close(found[plain], on_the_grid(x)[plain], rtol=0)
    assert_close(found[~x.isfinite()], x[~x.isfinite()])


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("base", [0, 1, 900, 1780])
def test_every_code_has_its_value(signed, base):
    codes = torch.arange(256)
    level = codes % (128 if signed else 256)
    size = (level + base).where(level > 0, 0).double()
    power = (size // 8).clamp(min=1) - 127
    expected = (size - 8 * (power + 126)) * 2 ** (power - 3) * torch.where(codes > level, -1, 1)
    scales = torch.full((8,), base + 2048 * signed, dtype=torch.int16)
    assert_same_bits(decode(Logarithmic(), [codes.byte(), scales]), expected.bfloat16())


def test_what_a_format_holds_is_stored_again_with_the_same_bits():
    format = Logarithmic()
    for x in (hard_values().nan_to_num(), torch.zeros(33), torch.zeros(0), torch.randn(300_001)):
        parts = stored(format, x)
        assert_same_bits(stored(format, decode(format, parts)), parts)
    assert not any(part.any() for part in stored(format, torch.zeros(33)))


@pytest.mark.parametrize("bits", [16, 8])
def test_a_remainder_keeps_its_leading_bits(bits):
    words, format = torch.arange(-(2**15), 2**15, dtype=torch.int32), Remainder(bits=bits)
    unit = 2 ** (16 - bits)
    assert_same_bits(decode(format, stored(format, words)), words // unit * unit)


@compiling
@pytest.mark.parametrize("format", [Logarithmic(), Bfloat16()], ids=["8", "16"])
def test_kernels_code_as_torch_does(backend, format):
    """The parts are written with column 1, and column 0 with what they held, which is read last."""
    names = ["float32"] * 2 + [SCALES if p.span > 1 else name_of(p.dtype) for p in format.parts]
    _, given, *parts = (ir.node("read", attr=c, extent=EACH) for c in range(len(names)))
    half = Word.of(ir.constant(2**31), EACH)
    roots = [*format.encode(given, half), format.decode(parts)]
    steps, at = lower(
        roots, lambda n: n.op in ("read", "word"), lambda n: Step(n.op, attr=n.attr or 0)
    )
    stores = tuple(zip(at, [*range(2, len(names)), 0], strict=True))
    news = [hard_values(), torch.randn(5), torch.randn(66_000 if backend == "numba" else 8_300)]
    olds = [stored(format, x.flip(0)) for x in news]
    leaves = [[x * 0, x, *map(torch.clone, old)] for x, old in zip(news, olds, strict=True)]
    run(backend, Kernel(steps, stores, (), tuple(names), "float32"), leaves, [[2**31]] * 3)
    for (before, x, *after), old in zip(leaves, olds, strict=True):
        assert_close(before, decode(format, old), rtol=0)
        if format == Bfloat16():  # It differs from torch's only in where halves go.
            assert_close((after[0] - x).abs(), (x.bfloat16() - x).abs(), rtol=0)
            assert_close(after[0][~x.isfinite()], x[~x.isfinite()])
        else:
            assert_same_bits(after, stored(format, x))
