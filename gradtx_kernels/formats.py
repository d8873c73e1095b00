"""Storage formats: pairs of functions in the IR, between float32 and what memory holds.

Rounding is stochastic: a value rounds up if bits of `random`, as a fraction of the spacing, cover
the distance to the next value. With uniform bits that is unbiased, and a value that the format can
hold stays as it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from gradtx_kernels import ir
from gradtx_kernels.ir import Node
from gradtx_kernels.kernel import SPAN
from gradtx_kernels.words import Word


class Part(NamedTuple):
    """One of the tensors that hold a slot."""

    name: str  # Its name in a checkpoint. Empty if the part holds the values themselves.
    dtype: torch.dtype
    span: int = 1  # The elements that share one of its entries.


@dataclass(frozen=True)
class Format:
    """The base format, which stores values as they are. In every format, zeros decode to zeros."""

    dtype: torch.dtype  # A dtype that can hold every decoded value.
    span: ClassVar[int] = 1

    @property
    def parts(self) -> tuple[Part, ...]:
        return (Part("", self.dtype),)

    def decode(self, parts: Sequence[Node]) -> Node:
        return parts[0]

    def encode(self, x: Node, random: Word) -> tuple[Node, ...]:
        return (x,)


@dataclass(frozen=True)
class Bfloat16(Format):
    dtype: torch.dtype = torch.bfloat16

    def encode(self, x: Node, random: Word) -> tuple[Node, ...]:
        return (rounded_at_random(x, self.dtype, random),)


@dataclass(frozen=True)
class Logarithmic(Format):
    """8 bits on the grid of floats with 3 bits of fraction, counted from a base that a span shares.

    The base puts the span's largest value on the last code. A span with a negative value gives one
    bit to the sign, and so covers 16 octaves where others cover 32. Below that range a signed
    span's values become 0, but an unsigned span's go up to the lowest code: a second moment that
    became 0 beside a first that did not would make a huge step.
    """

    dtype: torch.dtype = torch.bfloat16
    span: ClassVar[int] = SPAN

    @property
    def parts(self) -> tuple[Part, ...]:
        return Part("codes", torch.uint8), Part("scales", torch.int16, SPAN)

    def decode(self, parts: Sequence[Node]) -> Node:
        code, scale = map(Word, parts)
        # Sign-extending the code puts its sign in bit 11, where the scale flags a signed span.
        level = ((code ^ 128) - 128) & (scale & 2048 | _last_code(scale >> 11))
        base = (level << 23).min(scale & 2047)  # The level 0 is 0 on any base.
        return ((level + base) << 20).from_bits()

    def encode(self, x: Node, random: Word) -> tuple[Node, ...]:
        bits = Word.bits(x, random.node.extent)
        size = ((bits & 0x7FFFFFFF).min(_NAN) + (random >> 12)) >> 20
        sign = bits >> 31
        signed = sign.span_max()
        base = (size.span_max() - _last_code(signed)).max(0)
        code = (size - base).max(size.min(signed ^ 1)) | sign << 7
        return code.node, (base | signed << 11).node


@dataclass(frozen=True)
class Remainder(Format):
    """The difference between a float32's bit pattern and a bfloat16's, from -2**15 to 2**15.

    Only its leading `bits` are kept.
    """

    dtype: torch.dtype = torch.int32
    bits: int = 16

    @property
    def parts(self) -> tuple[Part, ...]:
        return (Part(f"remainder{self.bits}", getattr(torch, f"int{self.bits}")),)

    def decode(self, parts: Sequence[Node]) -> Node:
        return parts[0] if self.bits == 16 else (Word(parts[0]) << 8).node

    def encode(self, x: Node, random: Word) -> tuple[Node, ...]:
        return (x if self.bits == 16 else (Word(x) >> 8).node,)


_NAN = 0x7FC00000


def _last_code(signed: Word) -> Word:
    return signed << 7 ^ 255


def cut_to_bfloat16(x: Node, raised: Word) -> Node:
    """`x` as a bfloat16, truncated from `raised`: its bit pattern plus a rounding offset.

    A NaN keeps its own pattern, as the offset may have turned it into a number.
    """
    pattern = raised.where(ir.pointwise("eq", x, x), Word.bits(x, raised.node.extent))
    return pattern.truncated(16, x)


def rounded_at_random(x: Node, dtype: torch.dtype, random: Word) -> Node:
    """`x` rounded stochastically to a half-precision dtype, with the derivative of `x`."""
    elements = random.node.extent
    if dtype == torch.bfloat16:
        return cut_to_bfloat16(x, Word.bits(x, elements) + (random >> 16))
    # The low random bits round to float16's 10 bits of fraction.
    rounded = (Word.bits(x, elements) + (random & 0x1FFF)).truncated(19, x)
    # Below 2**-14 it has fewer, with a spacing of 2**-24. There the high bits round again, as a
    # signed dither of just under half that spacing, which changes no value that float16 can hold.
    dither = ir.pointwise("mul", random.number(), ir.constant(2.0**-56 * (1 - 2.0**-12)))
    # Zeros would get a random sign, and a NaN may have become a number.
    is_rounded = ir.pointwise("lt", ir.constant(0), ir.pointwise("abs", x))
    result = ir.pointwise("where", is_rounded, ir.pointwise("add", rounded, dither), x)
    return ir.pointwise("round_float16", result)
