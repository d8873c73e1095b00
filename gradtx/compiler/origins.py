"""Which stage each node comes from, for `explain`."""

from collections.abc import Iterable, Sequence
from typing import Any

from gradtx.compiler.graph import Graph
from gradtx.core.value import lift
from gradtx_kernels import ir
from gradtx_kernels.ir import Node


def nodes_of(values: Iterable[Any]) -> list[Node]:
    roots = [lift(value).nodes for value in values]
    return [n for r in roots for n in ([r] if isinstance(r, Node) else r.values())]


def note_origin(
    graph: Graph, stage: str, values: Iterable[Any], effects: Sequence[Node] = ()
) -> None:
    """Record the nodes that a stage has made in `graph.origins`.

    A node belongs to the first stage that made it, but a measure to all that asked for it.
    """
    origins = graph.origins
    for n in ir.walk([*effects, *nodes_of(values)], origins.__contains__):
        origins.setdefault(n, [stage] if n.args else [])
    for effect in effects:
        reached = ir.walk(effect.args, lambda n: n.op == "measure" or n.per_element)
        for n in (effect, *(n for n in reached if n.op == "measure")):
            origins[n] = list(dict.fromkeys([*origins[n], stage]))
