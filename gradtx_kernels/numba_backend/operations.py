"""The operations as LLVM instructions, on numbers or on vectors. Each takes the builder first."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from gradtx_kernels.numba_backend.exponential import exp, like, sigmoid, tanh

I16, I32, I64, F32, F64 = *map(ir.IntType, (16, 32, 64)), ir.FloatType(), ir.DoubleType()


def call(name: str, b: Any, *args: Any, result: Any = None, **flags: Any) -> Any:
    """Emit a call of one of LLVM's intrinsics."""
    kind = args[0].type
    lanes = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    name = f"llvm.{name}.{lanes}{getattr(kind, 'element', kind).intrinsic_name}"
    signature = ir.FunctionType(result or kind, [kind] * len(args))
    return b.call(b.module.declare_intrinsic(name, fnty=signature), args, **flags)


def from_float16(b: Any, x: Any) -> Any:
    return b.fpext(b.bitcast(x, like(x, ir.HalfType())), like(x, F32))


def to_float16(b: Any, x: Any) -> Any:
    return b.bitcast(b.fptrunc(x, like(x, ir.HalfType())), like(x, I16))


def from_bfloat16(b: Any, x: Any) -> Any:
    word = like(x, I32)
    return b.bitcast(b.shl(b.zext(x, word), word(16)), like(x, F32))


def to_bfloat16(b: Any, x: Any) -> Any:
    word = like(x, I32)
    bits = b.bitcast(x, word)
    odd = b.and_(b.lshr(bits, word(16)), word(1))
    nearest = b.lshr(b.add(b.add(bits, word(0x7FFF)), odd), word(16))
    return b.trunc(b.select(b.fcmp_unordered("uno", x, x), word(0x7FC0), nearest), like(x, I16))


def where(b: Any, test: Any, x: Any, y: Any) -> Any:
    compare = b.icmp_signed if test.type == like(test, I32) else b.fcmp_unordered
    return b.select(compare("!=", test, test.type(0)), x, y)


def _quotient(b: Any, x: Any, y: Any) -> Any:
    """Unsigned integer division, done in float64, which is exact and vectorises."""
    return b.fptoui(b.fdiv(b.uitofp(x, like(x, F64)), b.uitofp(y, like(y, F64))), x.type)


def _comparison(sign: str) -> Callable[..., Any]:
    return lambda b, x, y: b.select(b.fcmp_ordered(sign, x, y), x.type(1), x.type(0))


# The operations whose result has the type of their operands.
ON_REALS: dict[str, Callable[..., Any]] = {
    **{op: getattr(ir.IRBuilder, f"f{op}") for op in ("add", "sub", "mul", "div", "neg")},
    **{op: partial(call, op) for op in ("sqrt", "log", "pow", "cos", "floor")},
    **{op: _comparison(sign) for op, sign in (("lt", "<"), ("le", "<="), ("eq", "=="))},
    "abs": partial(call, "fabs"),
    "exp": exp,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "detach": lambda b, x: x,
}
ON_WORDS: dict[str, Callable[..., Any]] = {
    **{f"i{op}": getattr(ir.IRBuilder, op) for op in ("add", "sub", "mul")},
    **{op: getattr(ir.IRBuilder, f"{op}_") for op in ("and", "or")},
    "xor": ir.IRBuilder.xor,
    "shl": ir.IRBuilder.shl,
    "shr": ir.IRBuilder.lshr,
    "imin": partial(call, "smin"),
    "imax": partial(call, "smax"),
    "idiv": _quotient,
}
