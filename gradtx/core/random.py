"""Counter-based random numbers: a hash of a seed, a stream, the leaf, a count and the element.

The element is its row-major index in the whole leaf, and the leaf is a hash of its path. So the
numbers are the same for any sharding, memory order or back end, whatever other leaves there are.
"""

import hashlib
import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from gradtx.core.context import Context
from gradtx.core.value import Operand, Value, lift
from gradtx.layout.layout import Group, Layout, Leaf
from gradtx_kernels import ir
from gradtx_kernels.ir import Elements, Node
from gradtx_kernels.words import Word

_MIXERS = 0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def check_seed(what: str, seed: Any) -> int:
    if isinstance(seed, bool) or not isinstance(seed, Integral):
        raise TypeError(f"{what} must be an int, not {type(seed).__name__}")
    return int(seed)


def normal(ctx: Context, key: int, member: Value, count: Operand) -> Value:
    """A standard normal value for each element, anew for each stage, `key` and whole `count`.

    `member` is a whole number that is mixed into the key as the step runs.
    """

    def of(i: int, group: Group) -> Value:
        for leaf in group.leaves:
            if group.dtype.is_complex or math.prod(leaf.whole) > 2**32:
                raise ValueError(
                    f"{ctx.name} draws noise for real leaves of up to 2**32 elements, and "
                    f"{leaf.path!r} is {group.dtype} {leaf.whole}; mask it out, or split it"
                )
        counter = _index(group, i), Word.of(lift(count).at(i), Elements(i))
        halves = (member * 2.0**-32).floor(), member
        pairs = zip(_keys(ctx.layout, i, key, ctx.name), halves, strict=True)
        k0, k1 = (k ^ Word.of(x.at(i), Elements(i)) for k, x in pairs)
        return _box_muller(*_threefry(k0, k1, *counter))

    return ctx.per_group(of)


def rounding_bits(layout: Layout, i: int, seed: int, stream: str, count: Value) -> Word:
    """Uniform bits for each element of a group, for stochastic rounding.

    An element's bits need only be uniform and new for every step and stream, and one random offset
    for the whole leaf gives that. So all streams share the hash of the element's index.
    """

    def offset(seed: int, stream: str) -> Word:
        x = Word.of(count.at(i), Elements(i)) ^ _keys(layout, i, seed, stream)[0]
        for factor in _MIXERS:
            x = (x ^ x >> 16) * factor
        return x ^ x >> 16

    x = _index(layout.groups[i], i, _MIXERS[0], offset(0, ""))
    return (x ^ x >> 16) * _MIXERS[1] + offset(seed, stream)


def weight_bits(ctx: Context, i: int) -> Word:
    """The bits that round a group's new weights."""
    return rounding_bits(ctx.layout, i, 0, "master_weights", ctx.step)


def _by_leaf(values: Iterable[int], group: Group, i: int) -> Word:
    return Word.of(ir.vector((value % 2**32 for value in values), group.numbers), Elements(i))


def _keys(layout: Layout, i: int, seed: int, stream: str) -> tuple[Word, Word]:
    group = layout.groups[i]
    texts = (repr((seed, stream, layout.saved_paths[n])).encode() for n in group.numbers)
    keys = [int.from_bytes(hashlib.sha256(text).digest()[:8], "little") for text in texts]
    return _by_leaf(keys, group, i), _by_leaf((key >> 32 for key in keys), group, i)


def _index(group: Group, i: int, times: int = 1, plus: Word | int = 0) -> Word:
    """Each element's index in its whole leaf, multiplied by `times`, plus `plus`.

    The terms that are the same for a whole leaf are multiplied once, not for each element.
    """
    starts = _by_leaf(group.starts, group, i).node
    position = Word(ir.node("position", attr=starts, extent=Elements(i)))
    firsts, jumps = zip(*map(_geometry, group.leaves), strict=True)
    index = position * times + (_by_leaf(firsts, group, i) * times + plus)
    for k in range(max(map(len, jumps))):
        periods, lengths = zip(*(x[k] if k < len(x) else (1, 0) for x in jumps), strict=True)
        index += position // _by_leaf(periods, group, i) * (_by_leaf(lengths, group, i) * times)
    return index


def _geometry(leaf: Leaf) -> tuple[int, list[tuple[int, int]]]:
    """The index of the piece's first element in the whole leaf, and the jumps of that index.

    A jump is (period, distance): after every `period` places in memory, the index moves by an extra
    `distance`. A row-major leaf, or some of its rows, has no jumps.
    """
    strides = [math.prod(leaf.whole[dim + 1 :]) for dim in range(len(leaf.whole))]
    jumps, period, expected = [], 1, 1
    for dim in reversed(leaf.order or range(len(strides))):
        if (length := leaf.shape[dim]) > 1:
            if strides[dim] != expected:
                jumps.append((min(period, 2**32 - 1), strides[dim] - expected))
            period, expected = period * length, strides[dim] * length
    return sum(at * stride for at, stride in zip(leaf.corner, strides, strict=False)), jumps


def _threefry(k0: Word, k1: Word, x: Word, y: Word) -> tuple[Word, Word]:
    """Threefry-2x32 with 20 rounds, the generator that JAX uses."""
    keys = k0, k1, k0 ^ k1 ^ 0x1BD11BDA
    x, y = x + k0, y + k1
    for n in range(1, 6):
        for by in _ROTATIONS[(n - 1) % 2]:
            x += y
            y = (y << by | y >> (32 - by)) ^ x
        x, y = x + keys[n % 3], y + (keys[(n + 1) % 3] + n)
    return x, y


def _box_muller(x: Word, y: Word) -> Value:
    """A standard normal value from two random words, by the Box-Muller transform.

    It uses series that are good to float32, since a call of `log` or `cos` would not vectorise.
    """
    uniform = (Value((x >> 1).number()) + 0.5) * 2.0**-31
    angle = (Value(y.number()) + 0.5) * (math.pi / 2**32)
    sine = angle * _series(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)])
    return (-2 * _log(uniform.node, x.node.extent)).sqrt() * sine


def _log(x: Node, elements: ir.Extent) -> Value:
    """The natural logarithm, from `x = m * 2**k` with `m` within a factor of sqrt(2) of 1."""
    root_half = 0x3F3504F3
    shifted = Word.bits(x, elements) + (0x3F800000 - root_half)
    k, m = Value(((shifted >> 23) - 127).number()), (shifted & 0x7FFFFF) + root_half
    s = (Value(m.from_bits()) - 1) / (Value(m.from_bits()) + 1)
    return k * math.log(2) + s * _series(s * s, [2 / (2 * n + 1) for n in range(5)])


def _series(x: Value, terms: list[float]) -> Operand:
    return terms[0] + x * _series(x, terms[1:]) if terms[1:] else terms[0]
