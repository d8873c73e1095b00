"""A kernel's steps as LLVM instructions on vectors of one span."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from gradtx_kernels.kernel import SCALES, SPAN, Kernel, Step
from gradtx_kernels.numba_backend import operations as ops
from gradtx_kernels.numba_backend.operations import F32, F64, I32, I64

WORDS, _SINGLES = ir.VectorType(I32, SPAN), ir.VectorType(F32, SPAN)


class Vectors:
    """Emits a kernel's steps for one span.

    The caller sets the span's `pointers`, `first` and `lanes` before any step that varies.
    """

    pointers: Sequence[Any]
    first: Any  # The position in the leaf of the span's first element.
    lanes: Any  # Each lane's offset from `first`.

    def __init__(self, kernel: Kernel, b: Any, scalars: Sequence[Any]) -> None:
        self.kernel, self.b, self.scalars = kernel, b, scalars
        self.reals = ir.VectorType(F32 if kernel.dtype == "float32" else F64, SPAN)
        self.values: dict[int, Any] = {}

    def compute(self, i: int) -> Any:
        step = self.kernel.steps[i]
        self.values[i] = self._value(step, *(self.values[arg] for arg in step.args))
        return self.values[i]

    def stored(self, i: int, c: int) -> Any:
        """Step `i` as column `c` holds it."""
        b, dtype, step, x = self.b, self.kernel.columns[c], self.kernel.steps[i], self.values[i]
        if dtype == SCALES:
            return b.trunc(b.extract_element(x, I32(0)), ops.I16)
        if (dtype, step.op, step.attr) == ("bfloat16", "truncated", -1 << 16):  # Needs no rounding.
            x = b.lshr(self.values[step.args[0]], WORDS(16))
        if x.type == WORDS:
            return b.trunc(x, self.place(c).type.pointee)
        return self._to_memory(dtype, x)

    def place(self, c: int) -> Any:
        """Where the span lies in column `c`."""
        pointer = self.pointers[c]
        if self.kernel.columns[c] == SCALES:
            return pointer
        return self.b.bitcast(pointer, ir.VectorType(pointer.type.pointee, SPAN).as_pointer())

    def splat(self, x: Any) -> Any:
        one = self.b.insert_element(ir.VectorType(x.type, SPAN)(ir.Undefined), x, I32(0))
        return self.b.shuffle_vector(one, one, WORDS(0))

    def _as(self, x: Any, kind: Any) -> Any:
        if x.type == kind:
            return x
        return (self.b.fptrunc if kind == _SINGLES else self.b.fpext)(x, kind)

    def _value(self, step: Step, *args: Any) -> Any:
        b, op, attr = self.b, step.op, step.attr
        if op in ops.ON_REALS:
            return ops.ON_REALS[op](b, *args)
        if op == "imul" and attr and self.kernel.steps[step.args[0]].op == "position":
            # The lanes' products are the same for every span, so they leave the loop.
            return b.add(self.splat(b.mul(self.first, I32(attr))), b.mul(self.lanes, WORDS(attr)))
        if op in ops.ON_WORDS:
            return ops.ON_WORDS[op](b, *args, *([] if attr is None else [WORDS(attr)]))
        if op.startswith("round_"):
            dtype = op.removeprefix("round_")
            return self._from_memory(dtype, self._to_memory(dtype, *args))
        others: dict[str, Callable[..., Any]] = {
            "constant": lambda: self._as(self.splat(F64(float(attr))), self.reals),
            "scalar": lambda: self._as(self.splat(self.scalars[attr]), self.reals),
            "word": lambda: self.splat(b.trunc(b.fptosi(self.scalars[attr], I64), I32)),
            "position": lambda: b.add(self.splat(self.first), self.lanes),
            "read": lambda: self._from_memory(
                self.kernel.columns[attr], b.load(self.place(attr), align=1)
            ),
            "where": lambda *args: ops.where(b, *args),
            "bits": lambda x: b.bitcast(self._as(x, _SINGLES), WORDS),
            "from_bits": lambda x: self._as(b.bitcast(x, _SINGLES), self.reals),
            "truncated": lambda x, _: others["from_bits"](b.and_(x, WORDS(attr))),
            "number": lambda x: b.sitofp(x, self.reals),
            "span_max": lambda x: self.splat(self._largest(x, self.kernel.steps[step.args[0]])),
        }
        return others[op](*args)

    def _largest(self, x: Any, step: Step) -> Any:
        b = self.b
        if (step.op, step.attr) == ("shr", 31):  # Signs are gathered in one instruction.
            signs = b.icmp_signed("!=", x, WORDS(0))
            return b.zext(b.icmp_signed("!=", b.bitcast(signs, I32), I32(0)), I32)
        return ops.call("vector.reduce.smax", b, x, result=I32)

    def _from_memory(self, dtype: str, x: Any) -> Any:
        if dtype == SCALES:
            return self.splat(self.b.sext(x, I32))
        if "float" not in dtype:
            return (self.b.zext if dtype == "uint8" else self.b.sext)(x, WORDS)
        half = dtype.endswith("16")
        return self._as(getattr(ops, f"from_{dtype}")(self.b, x) if half else x, self.reals)

    def _to_memory(self, dtype: str, x: Any) -> Any:
        x = self._as(x, ir.VectorType(F64, SPAN) if dtype == "float64" else _SINGLES)
        return getattr(ops, f"to_{dtype}")(self.b, x) if dtype.endswith("16") else x
