"""The state while a chain is traced. What stages return is kept only if the call counts."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from gradtx.compiler.graph import Graph
from gradtx.compiler.storage import decoded, encoded
from gradtx.core import outcomes
from gradtx.core.grads import Grads
from gradtx.core.plan import Plan
from gradtx.core.stage import KEPT, CopyOfParams, Role, Setup, Stage
from gradtx.core.value import Operand, Value, lift, where
from gradtx_kernels import ir
from gradtx_kernels.ir import Node

# The state of these stages changes on skipped steps too.
_UNGATED = (Role.SCALE, Role.WINDOW, Role.SPIKE)


class Scope(NamedTuple):
    """What the wrappers around a stage have decided: whether it runs, and whether it is reset."""

    runs: Value = lift(1)
    restarts: Value | None = None


class _Proposal(NamedTuple):
    """A stage, and what its new state depends on beside the verdict."""

    stage: Stage
    weight: Value
    present: Value
    scope: Scope
    kept: Mapping[Node, Node] | None


class GatedState:
    """The state under trace: `old` and `new` hold every slot, by its key.

    `finish` puts the new values in the graph.
    """

    def __init__(self, plan: Plan, graph: Graph) -> None:
        self.plan, self.graph = plan, graph
        self.old = {
            key: Value(ir.node("entry", attr=key, extent=entry.extent))
            for key, entry in plan.entries.items()
        }
        chunks: dict[str, dict[int, Node]] = defaultdict(dict)
        for c in plan.chunks:
            chunks[c.name][c.group] = decoded(c)
        self.old |= {key: Value(nodes) for key, nodes in chunks.items()}
        self.new: dict[str, Any] = dict(self.old)
        self.of_stage: dict[str, dict[str, Value]] = defaultdict(dict)  # `old`, by stage and slot.
        for key, value in self.old.items():
            name, _, slot = key.partition("/")
            self.of_stage[name][slot] = value
        # The scopes of the inner chains traced since the last `commit`, by the keys of their lags.
        self.scopes: dict[str, Scope] = {}
        self._moved: dict[str, Scope] = {}  # Those scopes after `commit` has gated them.
        self._proposed: dict[int, _Proposal] = {}  # By place, the stages that await `commit`.

    def propose(
        self, place: int, stage: Stage, state: Mapping[str, Any], g: Grads, scope: Scope
    ) -> None:
        """Record the new state that a stage has made of `g`, for `commit` to gate."""
        name = self.plan.names[place]
        self.new |= {f"{name}/{slot}": lift(x) for slot, x in state.items() if slot != KEPT}
        if stage.role not in _UNGATED:
            self._proposed[place] = _Proposal(stage, g.weight, g.present, scope, state.get(KEPT))

    def commit(self, g: Grads) -> None:
        """Keep what stages have proposed, unless the gradient that it came from does not count."""
        for place, (stage, weight, present, scope, kept) in self._proposed.items():
            name = self.plan.names[place]
            gate = g.gate if weight.node is g.weight.node else g.gate & (weight != 0)
            counts, gate = gate, gate & scope.runs
            by_leaf = gate if stage.every_leaf else gate & present
            for slot, old in self.of_stage[name].items():
                key = f"{name}/{slot}"
                for_tree = key in self.plan.entries and old.node.extent is None
                self.new[key] = where(gate if for_tree else by_leaf, self.new[key], old)
            for before, after in (kept or {}).items():
                self.graph.kept[before] = ir.pointwise("where", by_leaf.node, after, before)
            if self.plan.trees.get(name) and kept is None:
                self.graph.commits[name] = gate.node, by_leaf.node
            if scope.restarts is not None:
                self._restart(place, stage, counts & scope.restarts)
        for lag, (runs, restarts) in self.scopes.items():
            self._moved[lag] = Scope(g.gate & runs, None if restarts is None else g.gate & restarts)
        self._proposed.clear()
        self.scopes.clear()

    def _restart(self, place: int, stage: Stage, restarts: Value) -> None:
        """Reset a stage's slots where `restarts` holds.

        Copies of the parameters are left alone, as their stages take them anew on a first step.
        """
        plan, name = self.plan, self.plan.names[place]
        if plan.trees.get(name):
            raise ValueError(f"the state of {name} cannot be reset; pass reset_state=False")
        setup = Setup(name, plan.layout, plan.layout.selected(place), [], plan.skips_missing)
        for slot, kind in stage.init(setup).items() if self.of_stage[name] else ():
            if slot in self.of_stage[name] and not isinstance(kind, CopyOfParams):
                key = f"{name}/{slot}"
                self.new[key] = where(restarts, getattr(kind, "start", 0), self.new[key])

    def finish(self, g: Grads, held: bool, outer_scale: Operand) -> None:
        """Put the new state in the graph. `outer_scale` is GradScaler's scale, or 0."""
        plan, graph, old, new = self.plan, self.graph, self.old, self.new
        scales = (old[plan.scale], new[plan.scale]) if plan.scale else (outer_scale,) * 2
        new |= outcomes.after_call(new, g, held, scales)
        before, after = old[outcomes.STEP], new[outcomes.STEP]
        for key, (runs, restarts) in self._moved.items():
            lag = old[key] + (after - before) - runs
            new[key] = lag if restarts is None else where(restarts, after, lag)
        for key, entry in plan.entries.items():  # A reduction may be over other ranks' leaves too.
            graph.entries[key] = ir.take(lift(new[key]).node, entry.extent or ())
        for c in plan.chunks:
            if (n := lift(new[c.name]).at(c.group)) is not old[c.name].at(c.group):
                graph.chunks |= encoded(c, n, plan.layout, before)
