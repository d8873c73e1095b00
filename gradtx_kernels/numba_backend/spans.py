"""The loop of a kernel that computes with words, written in vectors of one span.

Such a kernel is bound by arithmetic, not by memory. LLVM's vectoriser would leave the widest
registers unused, and cannot take a maximum over each span in the middle of a loop.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gradtx_kernels.kernel import SCALES, SPAN, Kernel, Step
from gradtx_kernels.numba_backend import operations as ops
from gradtx_kernels.numba_backend.operations import F32, F64, I32, I64
from gradtx_kernels.source import varying

_WORDS, _SINGLES = ir.VectorType(I32, SPAN), ir.VectorType(F32, SPAN)
_LANES = _WORDS(list(range(SPAN)))


def span_loop(kernel: Kernel) -> Any:
    """A function of a block's start and length, its columns' pointers and its scalars."""

    def typer(_: Any, start: Any, n: Any, columns: Any, scalars: Any) -> Any:
        def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
            pointers, numbers = (cgutils.unpack_tuple(b, x) for x in args[2:])
            _Emitter(kernel, b, numbers).block(args[0], args[1], pointers)

        return types.void(types.int64, types.int64, columns, scalars), emit

    return intrinsic(typer)


class _Emitter:
    def __init__(self, kernel: Kernel, b: Any, scalars: Sequence[Any]) -> None:
        self.kernel, self.b, self.scalars = kernel, b, scalars
        self.reals = ir.VectorType(F32 if kernel.dtype == "float32" else F64, SPAN)
        self.values: dict[int, Any] = {}

    def block(self, start: Any, n: Any, columns: Sequence[Any]) -> None:
        """The whole spans where they lie, and then a copy of the rest, in the same code.

        The copy repeats its last element to fill a span, which changes no maximum.
        """
        b, kernel, moving = self.b, self.kernel, varying(self.kernel)
        self._compute([i for i in range(len(kernel.steps)) if i not in moving])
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
            first, count = (
                b.select(is_rest, b.add(start, whole), start),
                b.select(is_rest, rest, whole),
            )
            lanes = ops.call("smin", b, _LANES, self._splat(b.sub(b.trunc(count, I32), I32(1))))
            with cgutils.for_range_slice(b, I64(0), count, I64(SPAN)) as (i, _):
                self.pointers = [self._at(c, x, i) for c, x in enumerate(pointers)]
                self.position = b.add(self._splat(b.trunc(b.add(first, i), I32)), lanes)
                self._compute(sorted(moving))
                for step, c in kernel.stores:
                    self._store(step, c)
            with b.if_then(is_rest):
                for _, c in kernel.stores:
                    cgutils.memcpy(b, ends[c], spare[c], I64(1) if self._is_scale(c) else rest)

    def _at(self, c: int, pointer: Any, i: Any) -> Any:
        return self.b.gep(pointer, [self.b.udiv(i, I64(SPAN)) if self._is_scale(c) else i])

    def _pad(self, target: Any, source: Any, count: Any) -> None:
        b = self.b
        with cgutils.for_range(b, I64(SPAN)) as loop:
            at = ops.call("smin", b, loop.index, b.sub(count, I64(1)))
            b.store(b.load(b.gep(source, [at]), align=1), b.gep(target, [loop.index]))

    def _is_scale(self, c: int) -> bool:
        return self.kernel.columns[c] == SCALES

    def _splat(self, x: Any) -> Any:
        one = self.b.insert_element(ir.VectorType(x.type, SPAN)(ir.Undefined), x, I32(0))
        return self.b.shuffle_vector(one, one, _WORDS(0))

    def _as(self, x: Any, kind: Any) -> Any:
        if x.type == kind:
            return x
        return (self.b.fptrunc if kind == _SINGLES else self.b.fpext)(x, kind)

    def _compute(self, steps: Sequence[int]) -> None:
        for i in steps:
            step = self.kernel.steps[i]
            self.values[i] = self._value(step, *(self.values[arg] for arg in step.args))

    def _value(self, step: Step, *args: Any) -> Any:
        b, op, attr = self.b, step.op, step.attr
        if op in ops.ON_REALS:
            return ops.ON_REALS[op](b, *args)
        if op in ops.ON_WORDS:
            return ops.ON_WORDS[op](b, *args, *([] if attr is None else [_WORDS(attr)]))
        if op.startswith("round_"):
            dtype = op.removeprefix("round_")
            return self._from_memory(dtype, self._to_memory(dtype, *args))
        others: dict[str, Callable[..., Any]] = {
            "constant": lambda: self._as(self._splat(F64(float(attr))), self.reals),
            "scalar": lambda: self._as(self._splat(self.scalars[attr]), self.reals),
            "word": lambda: self._splat(b.trunc(b.fptosi(self.scalars[attr], I64), I32)),
            "position": lambda: self.position,
            "read": lambda: self._read(attr),
            "where": lambda *args: ops.where(b, *args),
            "bits": lambda x: b.bitcast(self._as(x, _SINGLES), _WORDS),
            "from_bits": lambda x: self._as(b.bitcast(x, _SINGLES), self.reals),
            "upper_half": lambda x: others["from_bits"](b.and_(x, _WORDS(-1 << 16))),
            "number": lambda x: b.sitofp(x, self.reals),
            "span_max": lambda x: self._splat(self._largest(x, self.kernel.steps[step.args[0]])),
        }
        return others[op](*args)

    def _largest(self, x: Any, step: Step) -> Any:
        b = self.b
        if (step.op, step.attr) == ("shr", 31):  # Signs are gathered in one instruction.
            signs = b.icmp_signed("!=", x, _WORDS(0))
            return b.zext(b.icmp_signed("!=", b.bitcast(signs, I32), I32(0)), I32)
        return ops.call("vector.reduce.smax", b, x, result=I32)

    def _span(self, c: int) -> Any:
        pointer = self.pointers[c]
        return self.b.bitcast(pointer, ir.VectorType(pointer.type.pointee, SPAN).as_pointer())

    def _read(self, c: int) -> Any:
        if self._is_scale(c):
            return self._splat(self.b.sext(self.b.load(self.pointers[c]), I32))
        return self._from_memory(self.kernel.columns[c], self.b.load(self._span(c), align=1))

    def _from_memory(self, dtype: str, x: Any) -> Any:
        if "float" not in dtype:
            return (self.b.zext if dtype == "uint8" else self.b.sext)(x, _WORDS)
        half = dtype.endswith("16")
        return self._as(getattr(ops, f"from_{dtype}")(self.b, x) if half else x, self.reals)

    def _to_memory(self, dtype: str, x: Any) -> Any:
        x = self._as(x, ir.VectorType(F64, SPAN) if dtype == "float64" else _SINGLES)
        return getattr(ops, f"to_{dtype}")(self.b, x) if dtype.endswith("16") else x

    def _store(self, i: int, c: int) -> None:
        b, dtype, step, x = self.b, self.kernel.columns[c], self.kernel.steps[i], self.values[i]
        if dtype == SCALES:
            b.store(b.trunc(b.extract_element(x, I32(0)), ops.I16), self.pointers[c])
            return
        if dtype == "bfloat16" and step.op == "upper_half":  # It needs no rounding.
            x = b.lshr(self.values[step.args[0]], _WORDS(16))
        target = self._span(c)
        x = b.trunc(x, target.type.pointee) if x.type == _WORDS else self._to_memory(dtype, x)
        b.store(x, target, align=1)
