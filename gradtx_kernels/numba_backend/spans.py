"""The loops of a kernel that computes with words, written in vectors of one span.

Such a kernel is bound by arithmetic, not by memory. LLVM's vectoriser would leave the widest
registers unused, and cannot take a maximum over each span in the middle of a loop.
"""

from collections.abc import Sequence
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gradtx_kernels.kernel import SCALES, SPAN, Kernel, Step
from gradtx_kernels.numba_backend import operations as ops
from gradtx_kernels.numba_backend.fission import loops, per_element
from gradtx_kernels.numba_backend.operations import I32, I64
from gradtx_kernels.numba_backend.vectors import WORDS, Vectors
from gradtx_kernels.source import varying

__all__ = ["Kernel", "Step", "span_loop"]  # Generated source spells its kernel out.

# Elements in a strip: few enough that what one loop leaves for the next stays in the L1 cache.
_STRIP = 8 * SPAN
_LINE = 64  # Bytes in a line of the cache.
_AHEAD = 8 << 10  # Bytes, over all columns, that are asked for before they are needed.
_LANES = WORDS(list(range(SPAN)))


def span_loop(kernel: Kernel) -> Any:
    """The kernel as an intrinsic of a block's start, length, column pointers and scalars."""

    def typer(_: Any, start: Any, n: Any, columns: Any, scalars: Any) -> Any:
        def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
            pointers, numbers = (cgutils.unpack_tuple(b, x) for x in args[2:])
            _Emitter(kernel, b, numbers).block(args[0], args[1], pointers)

        return types.void(types.int64, types.int64, columns, scalars), emit

    return intrinsic(typer)


class _Emitter(Vectors):
    def __init__(self, kernel: Kernel, b: Any, scalars: Sequence[Any]) -> None:
        super().__init__(kernel, b, scalars)
        # Buffers for a strip: by step, values for later loops, and by column, values to store.
        self.kept: dict[int, Any] = {}
        self.waiting: dict[int, Any] = {}

    def block(self, start: Any, n: Any, columns: Sequence[Any]) -> None:
        """Emit one loop for a block's whole spans in place, and then for a copy of the rest.

        The copy repeats its last element to fill a span, which changes no maximum.
        """
        b, kernel = self.b, self.kernel
        for i in sorted(set(range(len(kernel.steps))) - varying(kernel)):
            self.compute(i)
        whole = b.and_(n, I64(-SPAN))
        rest = b.sub(n, whole)
        spare = [cgutils.alloca_once(b, x.type.pointee, SPAN) for x in columns]
        ends = [self._at(c, x, whole) for c, x in enumerate(columns)]
        with cgutils.for_range(
            b, b.select(b.icmp_signed(">", rest, I64(0)), I64(2), I64(1))
        ) as part:
            is_rest = b.trunc(part.index, ir.IntType(1))
            with b.if_then(is_rest):
                for c in range(len(columns)):
                    self._pad(spare[c], ends[c], I64(1) if self._is_scale(c) else rest)
            pointers = [b.select(is_rest, *pair) for pair in zip(spare, columns, strict=True)]
            first = b.select(is_rest, b.add(start, whole), start)
            self._strips(first, b.select(is_rest, rest, whole), pointers)
            with b.if_then(is_rest):
                for _, c in kernel.stores:
                    cgutils.memcpy(b, ends[c], spare[c], I64(1) if self._is_scale(c) else rest)

    def _strips(self, first: Any, count: Any, columns: Sequence[Any]) -> None:
        b, cut = self.b, loops(self.kernel)
        self.lanes = ops.call("smin", b, _LANES, self.splat(b.sub(b.trunc(count, I32), I32(1))))
        with cgutils.for_range_slice(b, I64(0), count, I64(_STRIP)) as (start, _):
            end = ops.call("smin", b, count, b.add(start, I64(_STRIP)))
            for k, loop in enumerate(cut):
                with cgutils.for_range_slice(b, start, end, I64(SPAN)) as (i, _):
                    self.pointers = [self._at(c, x, i) for c, x in enumerate(columns)]
                    self.first = b.trunc(b.add(first, i), I32)
                    span = b.udiv(b.sub(i, start), I64(SPAN))
                    self._steps(loop, self._operands(*cut[k + 1 :]), span)
                    self._stores(loop, loop is cut[-1], span)
                    for c in range(k, len(columns), len(cut)):
                        self._prefetch(c)

    def _prefetch(self, c: int) -> None:
        """Prefetch column `c`, or memory would idle in loops that only compute."""
        b, octets = self.b, ir.IntType(8).as_pointer()
        signature = ir.FunctionType(ir.VoidType(), [octets, I32, I32, I32])
        prefetch = b.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
        dtype = self.kernel.columns[c]
        width = sum(getattr(torch, x).itemsize for x in self.kernel.columns if x != SCALES)
        strips = max(_AHEAD // (width * _STRIP), 2)
        for at in (
            () if dtype == SCALES else range(0, SPAN, _LINE // getattr(torch, dtype).itemsize)
        ):
            ahead = b.bitcast(b.gep(self.pointers[c], [I64(strips * _STRIP + at)]), octets)
            b.call(prefetch, [ahead, I32(0), I32(3), I32(1)])

    def _operands(self, *cut: list[int]) -> set[int]:
        return {arg for loop in cut for i in loop for arg in self.kernel.steps[i].args}

    def _steps(self, loop: list[int], wanted_later: set[int], span: Any) -> None:
        b, wide = self.b, per_element(self.kernel)
        for i in sorted(self._operands(loop).intersection(self.kept)):
            x = b.load(b.gep(self.kept[i], [span]))
            self.values[i] = x if i in wide else self.splat(x)
        for i in loop:
            x = self.compute(i)
            if i not in wide:  # So LLVM computes it once, in a scalar register.
                x = b.extract_element(x, I32(0))
                self.values[i] = self.splat(x)
            if i in wanted_later:
                self.kept[i] = self._keep(x, span)

    def _stores(self, loop: list[int], is_last: bool, span: Any) -> None:
        """Emit a loop's stores. All are held until the last loop, as reads must come first."""
        b = self.b
        for i, c in self.kernel.stores:
            if is_last:
                waiting = self.waiting.get(c)
                x = b.load(b.gep(waiting, [span])) if waiting else self.stored(i, c)
                b.store(x, self.place(c), align=1)
            elif i in loop:
                self.waiting[c] = self._keep(self.stored(i, c), span)

    def _keep(self, x: Any, span: Any) -> Any:
        buffer = cgutils.alloca_once(self.b, x.type, _STRIP // SPAN)
        self.b.store(x, self.b.gep(buffer, [span]))
        return buffer

    def _at(self, c: int, pointer: Any, i: Any) -> Any:
        return self.b.gep(pointer, [self.b.udiv(i, I64(SPAN)) if self._is_scale(c) else i])

    def _pad(self, target: Any, source: Any, count: Any) -> None:
        b = self.b
        with cgutils.for_range(b, I64(SPAN)) as loop:
            at = ops.call("smin", b, loop.index, b.sub(count, I64(1)))
            b.store(b.load(b.gep(source, [at]), align=1), b.gep(target, [loop.index]))

    def _is_scale(self, c: int) -> bool:
        return self.kernel.columns[c] == SCALES
