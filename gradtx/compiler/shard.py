"""Sharding: sums over ranks become collectives, and ZeRO's values become slices.

Ranks that hold different leaves trace different graphs, and must still communicate alike. So
every effect is kept, in its order, whether or not this rank uses its result.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from gradtx.compiler.graph import Graph
from gradtx.compiler.passes import is_operand
from gradtx.compiler.program import Exchange
from gradtx.core.chain import FINGERPRINT, FLUSHED
from gradtx.core.context import Hook, Reduction
from gradtx.core.value import Value, where
from gradtx.distributed.drift import DriftCheck
from gradtx.distributed.process_group import ProcessGroup
from gradtx.distributed.statistics import gather_statistics
from gradtx.layout.layout import Group, Layout
from gradtx.layout.partial_sums import add_up_parts
from gradtx_kernels import ir
from gradtx_kernels.ir import Elements, Node

Results = Callable[[Node], Node]  # Maps an operation's "result" node to the node that replaces it.
# The square of a float64 leaf's norm can leave float64's range, but not in all of these units.
_UNITS = 1.0, 2.0**600, 2.0**-600


def shard(graph: Graph, layout: Layout) -> Graph:
    sharder = _Sharder(layout)
    new = ir.rewrite([*graph.effects, *graph.outputs], sharder.rule)
    return Graph(
        sharder.effects,
        {key: new[n] for key, n in graph.entries.items()},
        {c: sliced(new[n]) if c.sliced else new[n] for c, n in graph.chunks.items()},
        {old: new[n] for old, n in graph.kept.items()},
        {group: new[n] for group, n in graph.results.items()},
        {name: (new[a], new[b]) for name, (a, b) in graph.commits.items()},
        {new[n]: names for n, names in graph.origins.items() if n in new},
    )


def is_sliced(n: Node) -> bool:
    return isinstance(n.extent, Elements) and n.extent.sliced


def sliced(root: Node) -> Node:
    """This rank's slice of a value. Only what is in memory is cut; the rest is computed from it."""

    def is_source(n: Node) -> bool:
        return is_operand(n) or is_sliced(n)

    def cut(n: Node, args: list[Node]) -> Node:
        if not isinstance(n.extent, Elements) or n.extent.sliced:
            return n
        part = Elements(n.extent.group, True)
        if n.op in ir.POINTWISE:
            return ir.pointwise(n.op, *args)
        if n.op in ir.INTEGER or n.op == "word":
            return ir.node(n.op, *args, attr=n.attr, extent=part)
        if n.op == "spread":
            return ir.node(n.op, *args, extent=part)
        if n.op == "position":  # Its `attr` is where each leaf's slice starts.
            return ir.node("iadd", ir.node(n.op, extent=part), sliced(n.attr), extent=part)
        return ir.node("slice", n, extent=part)

    return ir.rewrite([root], cut, is_source)[root]


class _Sharder:
    """Rewrites a graph node by node. The method `_<op>` handles the nodes of that op."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.topology = layout, layout.topology
        self.effects: list[Node] = []
        self.results: dict[Node, Results] = {}

    def rule(self, n: Node, args: list[Node]) -> Node:
        if n.op == "result":
            return self.results[n.args[0]](n)
        if handler := getattr(self, f"_{n.op}", None):
            return handler(n, args)
        return ir.rebuilt(n, list(map(sliced, args)) if any(map(is_sliced, args)) else args)

    def effect(self, op: str, *args: Node, attr: Any, extent: ir.Extent = None) -> Node:
        self.effects.append(ir.node(op, *args, attr=attr, extent=extent))
        return self.effects[-1]

    def exchange(
        self, name: str, value: Node, before: Elements, after: Elements, dtype: Any
    ) -> Node:
        """Record the process group's collective `name`, over a leaf group's data ranks."""
        ranks = self.topology.along(self.layout.groups[before.group].sharding.reduce)

        def run(buffers: list[list[Tensor]]) -> list[list[Tensor]]:
            return [getattr(ranks, name)(buffers[0])]

        exchange = Exchange(name, run, (before,), (after,), dtype, ranks, not before.sliced)
        return ir.node(
            "result", self.effect("collective", value, attr=exchange), attr=0, extent=after
        )

    def gathered(self, value: Node) -> Node:
        if not isinstance(part := value.extent, Elements) or not part.sliced:
            return value
        return self.exchange("all_gather", value, part, Elements(part.group), None)

    def exchange_numbers(
        self, name: str, run: Any, pairs: Sequence[tuple[Node, Any]], data_sum: bool = False
    ) -> list[Node]:
        """Record a collective whose `run` works in place on numbers and vectors laid end to end."""
        extents = tuple(extent for _, extent in pairs)
        exchange = Exchange(
            name, lambda buffers: run(buffers[0][0]), extents, extents, data_sum=data_sum
        )
        total = self.effect("collective", *(n for n, _ in pairs), attr=exchange)
        return [ir.node("result", total, attr=i, extent=e) for i, e in enumerate(extents)]

    def _chunks(self, n: Node, _: list[Node]) -> Node:
        return ir.node(n.op, attr=n.attr, extent=Elements(n.attr.group, n.attr.sliced))

    def _store(self, n: Node, args: list[Node]) -> Node:
        column = n.attr
        value = sliced(args[0]) if column.sliced else args[0]
        return self.effect(n.op, value, attr=column, extent=Elements(column.group, column.sliced))

    def _fold(self, n: Node, measures: list[Node]) -> Node:
        """Weight each leaf's statistics by one over the number of ranks that hold the same values.

        So each element counts once in a sum over all ranks, and yet a NaN in any copy is seen.
        """
        reduction: Reduction = n.attr
        shares: dict[int, float] = {}
        for i, m in enumerate(measures):
            assert isinstance(m.extent, Elements)
            group = self.layout.groups[m.extent.group]
            shares |= dict.fromkeys(group.numbers, self.share_of(group))
            if reduction.reduced and group.sharding.reduce:
                part = Elements(m.extent.group, True)
                measures[i] = ir.node("measure", sliced(m.args[0]), attr=m.attr, extent=part)
        fold, extent = ir.node("fold", *measures, attr=reduction.ord, extent=n.extent), n.extent

        def row(result: Node) -> Node:
            assert isinstance(extent, tuple)
            power = 1 if result.attr else 1 / reduction.ord
            share = ir.vector((shares.get(i, 1) ** power for i in extent), extent)
            own = ir.node("result", fold, attr=result.attr, extent=extent)
            return ir.pointwise("mul", own, share) if extent else own

        self.results[n] = row
        return fold

    def share_of(self, group: Group) -> float:
        """One over the number of ranks that hold the same values of this group.

        Data ranks are not copies: they hold their own gradients, or slices of the reduced one.
        """
        topology, sharding = self.topology, group.sharding
        holders = topology.ranks // topology.stages * len(sharding.stages)
        return sharding.pieces * topology.size(sharding.reduce) / holders

    def _combine(self, n: Node, args: list[Node]) -> Node:
        (ord, reduced), extents, _ = n.attr
        topology, ranks = self.topology, self.layout.ranks
        mine = ir.vector((r == topology.process_group.rank for r in ranks), ranks)  # type: ignore[union-attr]
        rows = [*args[:-1], ir.pointwise("mul", args[-1], mine) if ranks else mine]
        pairs = list(zip(rows, extents, strict=True))[: len(rows) - (args[-1].known == 0)]
        # Before `shard_reduce`, each data rank has its own norms.
        own = bool(topology.data) and not reduced
        all_reduce = partial(_all_reduce, topology.process_group)
        if not ranks or (own and topology.size(topology.data) == len(ranks)):
            if ranks and pairs[1:]:
                rows[1 : len(pairs)] = self.exchange_numbers("all_reduce", all_reduce, pairs[1:])
        elif ord in (1, 2) and not own:
            # Another pipeline stage may hold float64 leaves, and all ranks must send alike.
            wide = topology.pipeline or any(
                x.compute.to_real().itemsize > 4 for x in self.layout.groups
            )
            units = _UNITS if wide and ord == 2 else _UNITS[:1]
            powers = [(((Value(rows[0]) / unit) ** ord).node, extents[0]) for unit in units]
            sums = self.exchange_numbers("all_reduce", all_reduce, [*powers, *pairs[1:]])
            rows[: len(pairs)] = _root(sums[: len(units)], ord), *sums[len(units) :]
        else:
            gather = partial(gather_statistics, topology, leaves=len(extents[0]), ord=ord, own=own)
            rows[: len(pairs)] = self.exchange_numbers("all_gather", gather, pairs)
        self.results[n] = lambda result: rows[result.attr]
        return n

    def _number_sum(self, n: Node, args: list[Node]) -> Node:
        ranks = self.topology.along(self.topology.data)
        assert ranks is not None
        seats = tuple(range(ranks.size))
        mine = ir.vector((seat == ranks.rank for seat in seats), seats)
        digest, *args = args
        inputs = (ir.node("input", attr=i) for i in (FLUSHED, FINGERPRINT))
        alike = [ir.pointwise("mul", x, mine) for x in (*inputs, digest)]
        pairs = [(x, x.extent) for x in (*alike, *args)]
        sums = self.exchange_numbers("all_reduce", DriftCheck(ranks), pairs, True)[len(alike) :]
        self.results[n] = lambda result: sums[result.attr]
        return n

    def _data_sum(self, n: Node, args: list[Node]) -> Node:
        topology = self.topology
        assert isinstance(n.extent, Elements)
        name = "reduce_scatter" if topology.scatter else "all_reduce"
        return self.exchange(
            name, args[0], n.extent, replace(n.extent, sliced=topology.scatter), n.attr
        )

    def _sum_parts(self, n: Node, args: list[Node]) -> Node:
        groups, extents = [self.layout.groups[i] for i in n.attr], tuple(map(Elements, n.attr))

        def run(buffers: list[list[Tensor]]) -> list[list[Tensor]]:
            add_up_parts(list(zip(groups, buffers, strict=True)), self.topology)
            return buffers

        if not groups:
            return n
        total = self.effect(
            "collective", *args, attr=Exchange("sum of parts", run, extents, extents)
        )
        self.results[n] = lambda r: ir.node(
            "result", total, attr=n.attr.index(r.attr), extent=r.extent
        )
        return total

    def _callback(self, n: Node, args: list[Node]) -> Node:
        hook: Hook = n.attr
        count = hook.inputs * len(hook.groups)
        cut = {arg.extent.group for arg in args[:count] if is_sliced(arg)}  # type: ignore[union-attr]
        cut |= {g for g in hook.groups if hook.stacking and self.layout.is_sliced(g)}
        parts = tuple(Elements(g, g in cut and not hook.whole) for g in hook.groups)
        inputs = [
            sliced(arg) if part.sliced else self.gathered(arg)
            for arg, part in zip(args, parts * hook.inputs, strict=False)
        ]
        call = self.effect("callback", *inputs, *args[count:], attr=(hook, parts))
        extents = dict(zip(hook.groups, parts, strict=True))

        def result(r: Node) -> Node:
            # Replicas stay equal even if the callback gives each rank another result.
            value = ir.node("result", call, attr=r.attr, extent=extents[r.attr[1]])
            return sliced(value) if r.attr[1] in cut else value

        self.results[n] = result
        return call

    def _writes(self, n: Node, _: list[Node]) -> Node:
        return self.effect(n.op, attr=None)

    def _summary(self, n: Node, args: list[Node]) -> Node:
        return self.effect(n.op, *args, attr=n.attr, extent=n.extent)

    def _reduce(self, n: Any, args: list[Node]) -> Node:
        """Reduce this rank's elements, then join the result with those of the other pieces."""
        (how, elements), group = n.attr, self.layout.groups[n.extent.group]
        elements = replace(elements, sliced=is_sliced(args[0]))
        own = self.effect(n.op, *args, attr=(how, elements), extent=n.extent)
        if elements.shapes is not None:
            return own
        leaf = next(x for x, s in zip(group.leaves, n.extent.shapes, strict=True) if s is not None)
        holders = self.layout.holders_of(leaf)
        if elements.sliced and (ranks := self.topology.along(group.sharding.reduce)):
            holders.append(ranks)
        if not holders:
            return own
        name = "all_gather" if how == "max" else "all_reduce"
        exchange = Exchange(name, partial(_join, holders, how), (n.extent,), (n.extent,))
        return ir.node(
            "result", self.effect("collective", own, attr=exchange), attr=0, extent=n.extent
        )


def _root(sums: Sequence[Node], ord: float) -> Node:
    """The norms, from the sums of their powers in the first or in all of `_UNITS`."""
    usual, *others = (Value(x) ** (1 / ord) * unit for x, unit in zip(sums, _UNITS, strict=False))
    if others:
        usual = where(usual == math.inf, others[0], where(usual < 2.0**-400, others[1], usual))
    return usual.node


def _join(holders: Sequence[ProcessGroup], how: str, buffers: list[list[Tensor]]) -> Any:
    ((summary,),) = buffers
    for ranks in holders:
        if how == "max":  # gloo's own maximum drops NaN.
            summary = ranks.all_gather([summary])[0].view(ranks.size, -1).amax(0)
        else:
            ranks.all_reduce([summary])
    return [[summary]]


def _all_reduce(ranks: Any, row: Tensor) -> None:
    ranks.all_reduce([row])
