"""Arithmetic on 32-bit integers, in the IR. It wraps around."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gradtx_kernels import ir
from gradtx_kernels.ir import Extent, Node


def _binary(op: str) -> Callable[[Word, Word | int], Word]:
    def apply(self: Word, other: Word | int) -> Word:
        if isinstance(other, Word):
            return Word(self._make(op, other.node))
        return Word(self._make(op, attr=(other + 2**31) % 2**32 - 2**31))

    return apply


@dataclass(frozen=True)
class Word:
    """32 bits for each element. `>>` and `//` take them as unsigned, `min` and `max` as signed."""

    node: Node

    @staticmethod
    def of(number: Node, elements: Extent) -> Word:
        """The low 32 bits of a whole `number`, which is one for the tree or one for each leaf."""
        return Word(ir.node("word", number, extent=elements))

    @staticmethod
    def bits(x: Node, elements: Extent) -> Word:
        """The bit pattern of a value as a float32."""
        return Word(ir.node("bits", x, extent=elements))

    __add__, __sub__, __mul__, __floordiv__ = map(_binary, ("iadd", "isub", "imul", "idiv"))
    __and__, __or__, __xor__ = map(_binary, ("and", "or", "xor"))
    __lshift__, __rshift__, min, max = map(_binary, ("shl", "shr", "imin", "imax"))

    def from_bits(self) -> Node:
        """The float32 that has this pattern."""
        return self._make("from_bits")

    def truncated(self, bits: int, unrounded: Node) -> Node:
        """The float32 in the leading `bits` of this pattern, with the derivative of `unrounded`."""
        return self._make("truncated", unrounded, attr=-1 << (32 - bits))

    def where(self, test: Node, other: Word) -> Word:
        return Word(ir.pointwise("where", test, self.node, other.node))

    def number(self) -> Node:
        """The signed integer as a real number."""
        return self._make("number")

    def span_max(self) -> Word:
        """The largest word in each element's span. The words must not be negative."""
        return Word(self._make("span_max"))

    def _make(self, op: str, *others: Node, attr: int | None = None) -> Node:
        return ir.node(op, self.node, *others, attr=attr, extent=self.node.extent)
