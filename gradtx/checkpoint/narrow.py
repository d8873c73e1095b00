"""The entries of a slot in a narrow format: "stage/slot:part/path", as small as in memory.

They have keys of their own, since torch.distributed.checkpoint would cast codes to numbers. Scales
follow a leaf's memory order, so their key names that order if it is not row-major: "scales_1_0".
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradtx.core.plan import Chunks
from gradtx.core.state import State
from gradtx.distributed.agreement import gather
from gradtx.distributed.dtensors import DTensorForm, form_of, local, whole
from gradtx.layout.layout import Leaf
from gradtx_kernels.formats import Format, Logarithmic, Remainder
from gradtx_kernels.kernel import SPAN
from gradtx_kernels.tensors import Order, flat, shaped
from gradtx_kernels.torch_backend.formats import decode

_FORMATS = Logarithmic(), Remainder(bits=16), Remainder(bits=8)
_PART = re.compile(r"([^/]+/[^/:]+):([a-z\d]+)((?:_\d+)*)(/.*)", re.DOTALL)


def part_names(chunks: Chunks, order: Order = ()) -> list[str]:
    suffix = "".join(f"_{dim}" for dim in order)
    return [
        f"{chunks.name}:{part.name}{suffix * (part.span > 1)}" if part.name else chunks.name
        for part in chunks.format.parts
    ]


def pieces_of(
    chunks: Chunks, leaf: Leaf, parts: Sequence[Tensor], in_spans: bool = True
) -> dict[str, tuple[Leaf, Tensor]]:
    """Each entry of a leaf, by its key without the path: its form, and this rank's piece.

    A span is a run of elements that share one scale. Where the ranks' pieces are not whole spans,
    the entry holds the decoded values. bfloat16 holds them exactly, and they encode to the same
    codes.
    """
    format = chunks.format
    if format.span > 1 and not (in_spans and (not leaf.form or _in_spans(leaf.form))):
        return {chunks.name: (leaf, leaf.shaped(decode(format, parts)))}
    forms = [leaf if part.span == 1 else _scales_of(leaf) for part in format.parts]
    triples = zip(part_names(chunks, leaf.order), forms, parts, strict=True)
    return {name: (form, form.shaped(part)) for name, form, part in triples}


def _in_spans(form: DTensorForm) -> bool:
    last = len(form.shape) - 1
    cuts = [
        form.mesh.size(i) for i, p in enumerate(form.placements) if getattr(p, "dim", -1) == last
    ]
    return last >= 0 and form.shape[last] % (SPAN * math.prod(cuts)) == 0


def ragged_pieces(state: State) -> set[int]:
    """The numbers of declared leaves whose piece is not whole spans on some rank. Collective."""
    layout = state._plan.layout
    ranks = any(stage.storage for stage in state._stages) and layout.topology.process_group
    mine = {x.number for x in layout.leaves if x.cuts and not _has_whole_spans(x)}
    return mine.union(*gather(ranks, mine)) if ranks else mine


def _has_whole_spans(leaf: Leaf) -> bool:
    """Whether each row of this rank's piece starts a span."""
    return not leaf.order and bool(leaf.shape) and not leaf.shape[-1] % SPAN


def _scales_of(leaf: Leaf) -> Leaf:
    def shrunk(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return (*sizes[:-1], *(n // SPAN for n in sizes[-1:]))

    if not _has_whole_spans(leaf):
        shape: tuple[int, ...] = (-(-math.prod(leaf.shape) // SPAN),)
        return replace(leaf, shape=shape, whole=shape, order=())
    form = leaf.form and replace(leaf.form, shape=shrunk(leaf.form.shape))
    shape, all_ranks, origin = map(shrunk, (leaf.shape, leaf.whole, leaf.origin))
    return replace(leaf, shape=shape, whole=all_ranks, origin=origin, form=form)


@dataclass(frozen=True)
class Coded:
    """An encoded entry. It is decoded on use, so only one leaf is in full precision at a time."""

    format: Format
    parts: list[Tensor]
    order: Order
    dtype, is_meta = torch.float32, False

    @property
    def shape(self) -> torch.Size:
        return self.parts[0].shape

    def values(self) -> Tensor:
        form, *others = map(form_of, self.parts)
        alike = all(x and form and x == replace(form, shape=x.shape) for x in others)
        apart = form if form and alike and (not others or _in_spans(form)) else None
        first, *rest = map(local if apart else whole, self.parts)
        flats = [flat(first, self.order), *(x.reshape(-1).to(first.device) for x in rest)]
        values = shaped(decode(self.format, flats), first.shape, self.order)
        return apart.wrap(values) if apart else values


def values_of(entry: Any) -> Any:
    return entry.values() if isinstance(entry, Coded) else entry


def joined(saved: Mapping[Any, Any]) -> dict[Any, Any]:
    """`saved` with each leaf's parts joined into one `Coded`, under the key of its values."""
    entries, found = {}, dict[str, dict[str, tuple[Any, str]]]()
    for key, value in saved.items():
        if match := _PART.fullmatch(str(key)):
            found.setdefault(match[1] + match[4], {})[match[2]] = key, match[3]
        entries[key] = value
    for key, named in found.items():
        for format in (f for f in _FORMATS if named.keys() == {part.name for part in f.parts}):
            keys, orders = zip(*(named[part.name] for part in format.parts), strict=True)
            order = tuple(map(int, orders[-1].split("_")[1:]))
            coded = Coded(format, [entries.pop(part) for part in keys], order)
            entries.setdefault(key, _checked(key, coded))
    return entries


def _checked(key: str, coded: Coded) -> Coded:
    for part, x in zip(coded.format.parts, coded.parts, strict=True):
        if not (
            isinstance(x, Tensor)
            and (x.dtype, x.numel(), x.is_meta)
            == (part.dtype, -(-coded.shape.numel() // part.span), False)
            and sorted(coded.order) in ([], list(range(len(coded.shape))))
        ):
            raise ValueError(
                f"the checkpoint's {key!r} is damaged: its {part.name} must be {part.dtype}, with "
                f"an entry for every {part.span} of its elements; load it as it was saved, uncast"
            )
    return coded


def converted(values: Tensor, chunks: Chunks, parts: Sequence[Tensor]) -> Tensor:
    """Convert saved master weights, whole or remainders, to the form that `chunks` stores.

    `parts` are the slot's contents before the load.
    """
    if isinstance(chunks.format, Remainder):
        return _as_remainder(values) if values.is_floating_point() else values
    return _as_masters(values, parts[0]) if values.dtype == Remainder.dtype else values


def _as_remainder(masters: Tensor) -> Tensor:
    """The difference in bit pattern between master weights and their nearest bfloat16."""
    wide = masters.float()
    return (wide.view(torch.int32) - wide.bfloat16().float().view(torch.int32)).clamp(max=0x7FFF)


def _as_masters(remainder: Tensor, copies: Tensor) -> Tensor:
    """The inverse of `_as_remainder`. `copies`, rounded to bfloat16, give the parameters."""
    weights = copies.bfloat16().float()
    bits = weights.view(torch.int32) + remainder * (weights != 0)
    # At a tie between two bfloat16 values, nudge the master so that it rounds to its parameter.
    # Otherwise the next step would discard it as stale.
    return (bits + (bits.view(torch.float32).bfloat16() != weights)).view(torch.float32)
