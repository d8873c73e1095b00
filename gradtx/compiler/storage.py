"""Converting between a slot's values, which stages see, and the columns of its storage format."""

from gradtx.core.plan import Chunks, Column
from gradtx.core.random import rounding_bits
from gradtx.core.value import Value
from gradtx.layout.layout import Layout
from gradtx_kernels import ir
from gradtx_kernels.formats import Format
from gradtx_kernels.ir import Elements, Node


def decoded(chunks: Chunks) -> Node:
    return chunks.format.decode(_columns(chunks))


def encoded(chunks: Chunks, new: Node, layout: Layout, step: Value) -> dict[Column, Node]:
    """Each column's new contents, for the slot's new value.

    A gate on the value is moved outside the encoding, so that a skipped step leaves memory alone.
    """
    if type(chunks.format) is Format:
        return {chunks.columns[0]: new}
    gated = new.op == "where" and new.args[2] is decoded(chunks)
    gate, new = new.args[:2] if gated else (ir.constant(1), new)
    random = rounding_bits(layout, chunks.group, chunks.seed, chunks.name, step)
    parts = zip(chunks.columns, chunks.format.encode(new, random), _columns(chunks), strict=True)
    return {column: ir.pointwise("where", gate, part, old) for column, part, old in parts}


def _columns(chunks: Chunks) -> list[Node]:
    return [ir.node("chunks", attr=c, extent=Elements(c.group)) for c in chunks.columns]
