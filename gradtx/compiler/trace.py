"""Tracing: each stage is called once, on symbolic values. Masks are applied here."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from gradtx.compiler.digest import digest_of
from gradtx.compiler.gating import GatedState, Scope
from gradtx.compiler.graph import Graph, Kind
from gradtx.compiler.measuring import recheck_place, report_places
from gradtx.compiler.origins import nodes_of, note_origin
from gradtx.core import outcomes
from gradtx.core.chain import FOUND_INF, GRAD_SCALE, PRESENT, VALUE, WEIGHT, Chain, Form
from gradtx.core.context import Context, as_stored
from gradtx.core.grads import Grads, inverse
from gradtx.core.hyperparams import follows_schedule, join
from gradtx.core.kinds import Outcome, Surrounding, Watching
from gradtx.core.plan import Plan
from gradtx.core.random import weight_bits
from gradtx.core.stage import KEPT, Role, Stage, summing_place
from gradtx.core.value import Operand, Value, lift, where
from gradtx.core.wrapper import inner_chains, lag_slot
from gradtx.layout.layout import Group
from gradtx_kernels import ir
from gradtx_kernels.formats import rounded_at_random
from gradtx_kernels.ir import Elements


def trace(chain: Chain, plan: Plan, kind: Kind) -> Graph:
    return _Tracer(chain, plan, kind).run()


def reads_params(chain: Chain, plan: Plan, variants: Any) -> bool:
    """Whether the updates or the new state depend on the parameters."""
    graph = trace(chain, plan, Kind(False, False, False, True, None, variants=variants))
    return _reach_params([*graph.effects, *graph.outputs])


def _reach_params(roots: Iterable[ir.Node]) -> bool:
    return any(n.op == "parameter" for n in ir.walk(roots))


def _input(index: int, extent: ir.Extent = None) -> Value:
    return Value(ir.node("input", attr=index, extent=extent))


class _Tracer:
    def __init__(self, chain: Chain, plan: Plan, kind: Kind) -> None:
        self.chain, self.plan, self.kind, self.graph = chain, plan, kind, Graph()
        self.groups = range(len(plan.layout.groups))
        self.state = GatedState(plan, self.graph)
        self.stages = list(self._bound())
        self.surrounding = {i: x for i, x in enumerate(self.stages) if isinstance(x, Surrounding)}
        variants, inputs = iter(kind.variants), map(_input, count(len(chain.numbers)))
        self.variants = {
            place: (variant, [next(inputs) for _ in range(tensors)])
            for place, (variant, tensors) in zip(chain.retraced, variants, strict=True)
        }
        self.stored = self._elements("parameter")
        self.ctx = Context(
            plan.layout,
            self.graph.effects,
            self.stored,
            self.stored,
            kind.has_params,
            not kind.held,
            self.state.old[outcomes.STEP],
            lift(1),
            self._digest(),
            kind.streams,
        )
        self.reported = report_places(self.stages, bool(plan.layout.topology.data))
        self.scope = Scope()
        self.landing: tuple[Value, Value] | None = None  # The update, and the new parameters.
        self.unchanged: Grads | None = None  # The gradient, before any clip or optimizer.
        self.grad: dict[int, ir.Node] = {}  # By group, what its first optimizer stage got.

    def _elements(self, op: str) -> Value:
        return Value({g: ir.node(op, extent=Elements(g)) for g in self.groups})

    def _bound(self) -> Iterator[Stage]:
        """The stages, with a symbolic value for each hyperparameter."""
        chain, overrides = self.chain, count()
        for place, (name, stage) in enumerate(zip(self.plan.names, chain.stages, strict=True)):
            values, step = {}, chain.step_for(name, self.state.old.__getitem__)
            for key, (given, _) in stage.hyperparams.items():
                value = self._hyperparam(chain.forms[f"{name}.{key}"], place, step)
                is_set, to = (Value(ir.node("override", attr=next(overrides))) for _ in range(2))
                values[key] = value if follows_schedule(given) else where(is_set, to, value)
            yield stage.bound(values)

    def _hyperparam(self, form: Form, place: int, step: Value) -> Value:
        if form.parts is None:
            value = join(form.form, map(_input, count(form.first)))
            return value if isinstance(value, Value) else value(step)
        leaves = tuple(leaf.number for leaf in self.plan.layout.reaching(place))
        value, chosen = _input(form.first, leaves), _input(form.first + 1, leaves)
        for i, part in enumerate(form.parts, 1):
            value = where(chosen == i, self._hyperparam(part, place, step), value)
        return value

    def _digest(self) -> Value:
        """A digest of the step and of the stages' inputs from `shard_reduce` on."""
        if self.kind.held or not self.plan.layout.topology.data:
            return lift(0)
        roles = [stage.role for stage in self.stages]
        numbers: list[Any] = [self.state.old[outcomes.STEP]]
        for place in range(roles.index(Role.REDUCE), len(roles)):
            numbers += [value for value, _ in self.stages[place].hyperparams.values()]
            numbers += self.variants.get(place, (None, []))[1]
        return digest_of(numbers)

    def _context(self, place: int) -> Context:
        ctx, layout = self.ctx, self.plan.layout
        masked, params = self.stages[place].masks, ctx.params
        if layout.topology.scatter and not ctx.reduced:  # Master weights cover only the slice.
            params = ctx.per_group(lambda g, _: self.stored if layout.is_sliced(g) else ctx.params)
        name, variant = self.plan.names[place], self.variants.get(place)
        inner = [
            partial(self._inner, f"{name}/{lag_slot(i)}", places)
            for i, places in enumerate(inner_chains(self.stages, place))
        ]
        at = place if masked else None
        runs = None if self.scope.runs.node.known == 1 else self.scope.runs
        ctx = replace(ctx, name=name, place=at, params=params, variant=variant)
        return replace(ctx, inner=inner, runs=runs)

    def run(self) -> Graph:
        stages, kind = self.stages, self.kind
        for place, around in self.surrounding.items():
            ctx = replace(self._context(place), params=self.ctx.params)
            asked = around.prepare(self.state.of_stage[ctx.name], ctx)
            if any(asked.params.at(i) is not ctx.params.at(i) for i in self.groups):
                self._require_params(ctx.name, [asked.params])
            self.ctx = replace(self.ctx, params=asked.params, scale=asked.scale)
        g = self._unscaled(self._gradient()) if kind.scaled else self._gradient()
        summing, rechecked = summing_place(stages), recheck_place(stages)
        for place in self._outermost(range(len(stages))):
            stage, g = stages[place], self._add_up_parts(g) if place == summing else g
            self._report(place, g)
            g = g.checked_again() if place == rechecked else g
            if stage.role is Role.WINDOW:
                self.state.commit(g)
            g = self._update(place, g)
            if stage.role is Role.WINDOW and kind.held:
                return self._finish(g, None)
        g = self._add_up_parts(g) if summing == len(stages) else g
        g = g.checked_again() if rechecked == len(stages) else g
        return self._finish(g, self._land(g))

    def _outermost(self, places: range) -> Iterator[int]:
        """The places in the range that no wrapper in the range encloses."""
        place = places.start
        while place < places.stop:
            yield place
            place += 1 + sum(map(len, inner_chains(self.stages, place)))

    def _inner(
        self,
        lag: str,
        places: range,
        g: Grads,
        when: Operand = 1,
        params: Value | None = None,
        restarts: Value | None = None,
    ) -> Grads:
        """Trace a wrapper's inner chain. With `lag` and `places` bound, this is an `Inner`."""
        outer, ctx, given = self.scope, self.ctx, g
        if restarts is not None:
            restarts = (outer.runs & restarts) | (0 if outer.restarts is None else outer.restarts)
        self.scope = self.state.scopes[lag] = Scope(
            outer.runs & when, outer.restarts if restarts is None else restarts
        )
        weights = ctx.params.on(self.groups) | ({} if params is None else params.on(g.ctx.groups))
        step = self.state.old[outcomes.STEP] - self.state.old[lag]
        self.ctx = replace(ctx, step=step, params=Value(weights))
        # A masked wrapper holds only its own leaves, and its stages leave the others alone.
        base = self._elements("gradient").on(self.groups) | g.base.on(g.ctx.groups)
        local = ctx.per_group(lambda i, _: Value(g.local.at(i)) if i in given.ctx.groups else 1)
        g = replace(g, ctx=self.ctx, base=Value(base), local=local, ok=g.ok & when, moves=lift(1))
        for place in self._outermost(places):
            self._report(place, g)
            g = self._update(place, g)
        self.scope, self.ctx = outer, ctx
        result = (
            replace(g, ctx=given.ctx).with_values(g.values) if lift(when).node.known != 1 else g
        )
        return replace(result, ctx=given.ctx, ok=given.ok, moves=g.moves & when)

    def _report(self, place: int, g: Grads) -> None:
        if place in self.reported:
            self.state.new |= outcomes.with_norms(self.state.new, g, g.statistics(g.ord))

    def _gradient(self) -> Grads:
        clips: Any = (s for s in self.stages if s.role is Role.CLIP and s.measures and not s.masks)
        ord = next((clip.ord for clip in clips), 2.0)
        g = Grads(self.ctx, self._elements("gradient"), ord, scale=self.ctx.scale)
        if self.kind.weighting:
            g = replace(g, weight=_input(WEIGHT))
        if self.chain.needs_value:
            summed = self.kind.weighting == "count"
            g = replace(g, value=_input(VALUE) * (inverse(g.weight) if summed else 1))
        if self.plan.skips_missing:
            g = replace(g, present=self._present())
        if self.kind.weighting == "count":
            mean = inverse(g.weight)
            g = g.times(
                self.ctx.per_group(lambda _, group: 1 if group.sharding.prereduced else mean)
            )
        return g

    def _unscaled(self, g: Grads) -> Grads:
        """Divide out GradScaler's scale, and reject an overflow.

        GradScaler says only that there was one, so the gradient is checked again to find the leaf.
        """
        g, (overflows,) = g * (1 / _input(GRAD_SCALE)), self.ctx.sum_over_ranks(_input(FOUND_INF))
        return g.skip_unless(g.all_finite() & (overflows == 0), "nonfinite")

    def _present(self) -> Value:
        """Whether each leaf has a gradient.

        A leaf whose gradient lies in parts always has one, as another rank may hold a part.
        """
        layout = self.plan.layout
        parts = {n for group in layout.groups if group.sharding.in_parts for n in group.numbers}
        always = ir.vector((n in parts for n in layout.everywhere), layout.everywhere)
        return Value(always) | _input(PRESENT, layout.everywhere)

    def _add_up_parts(self, g: Grads) -> Grads:
        """Sum `Partial` gradients, and those of weights tied across pipeline stages."""
        layout = self.plan.layout
        if not layout.topology.process_group:
            return g
        groups = tuple(i for i in self.groups if layout.groups[i].sharding.in_parts)
        parts = g.values.on(groups)
        total = self.ctx.effect("sum_parts", *parts.values(), attr=groups)
        sums = {i: ir.node("result", total, attr=i, extent=Elements(i)) for i in groups}
        return self._merged(g, g.summed(Value(parts), Value(g.base.on(self.groups) | sums)), groups)

    def _update(self, place: int, g: Grads) -> Grads:
        stage, ctx, effects = self.stages[place], self._context(place), len(self.graph.effects)
        if stage.role in (Role.WINDOW, Role.REDUCE):
            self.grad, self.unchanged = {}, None
        elif stage.role in (Role.CLIP, Role.OPTIMIZER):
            self.unchanged = self.unchanged or g
        if stage.role is Role.OPTIMIZER:
            self.grad = replace(g, ctx=ctx).values.on(ctx.groups) | self.grad
            ctx = replace(ctx, grad=Value(self.grad))
        given = replace(g, ctx=ctx, version=g.version + bool(stage.masks))
        result, state = stage.update(given, self.state.of_stage[ctx.name], ctx)
        self.state.propose(place, stage, state, g, self.scope)
        made = [result.base, result.local, result.factor, result.ok]
        made += [value for slot, value in state.items() if slot != KEPT]
        made += map(Value, state.get(KEPT, {}).values())
        self._require_params(ctx.name, [*made, *map(Value, self.graph.effects[effects:])])
        note_origin(self.graph, ctx.name, made, self.graph.effects[effects:])
        self.ctx = replace(self.ctx, reduced=ctx.reduced or stage.role is Role.REDUCE)
        return self._merged(g, result, ctx.groups) if stage.masks else replace(result, ctx=self.ctx)

    def _require_params(self, stage: str, made: Iterable[Operand]) -> None:
        if not self.kind.has_params and _reach_params(nodes_of(made)):
            raise ValueError(f"{stage} needs the parameters: call update(grads, state, params)")

    def _merged(self, g: Grads, part: Grads, groups: Iterable[int]) -> Grads:
        """The gradient that is `part` in these groups, and `g` in the others."""
        groups = list(groups)
        base = g.base.on(self.groups) | part.base.on(groups)
        local = (g.local * g.factor).on(self.groups) | (part.local * part.factor).on(groups)
        merged = replace(part, base=Value(base), local=Value(local), factor=lift(1))
        return replace(merged, ctx=self.ctx, moves=lift(1), version=part.version + 1)

    def _land(self, g: Grads) -> Value:
        """Make the results, and return the parameters as the next call will see them."""
        ctx, gate, stored = self.ctx, g.gate & g.moves & g.present, self.stored
        updated = held = ctx.params + g.values
        for place, stage in self.surrounding.items():
            before, held = held, stage.rounded(held, self._context(place))
            if any(held.at(i) is not before.at(i) for i in self.groups):
                self._require_params(self.plan.names[place], [held])
        mastered = {i for i in self.groups if ctx.params.at(i) is not stored.at(i)}
        own = mastered | {i for i in self.groups if held.at(i) is not updated.at(i)}

        def landed(i: int, group: Group) -> Value:
            """The group's new weights. Half-precision ones are rounded stochastically.

            Rounding to the nearest would lose every step below half of a weight's last place.
            """
            if i in own or group.dtype == group.compute or not self.kind.steps:
                return Value(held.at(i))
            return Value(rounded_at_random(held.at(i), group.dtype, weight_bits(ctx, i)))

        new = ctx.per_group(landed)
        rounded = ctx.per_group(lambda i, group: as_stored(Value(new.at(i)), group))
        if self.kind.steps:
            results = where(gate, new, stored)
        else:
            change = Value(g.values.on(self.groups) | (rounded - stored).on(own))
            results = where(gate, change, 0)
        self.graph.results = results.on(self.groups)
        self.landing = where(gate, g.values, 0), where(gate, rounded, stored)
        return where(g.present, Value(rounded.on(self.groups) | updated.on(mastered)), ctx.params)

    def _finish(self, g: Grads, params: Value | None) -> Graph:
        outcome, state = Outcome(g.verdict, params), self.state
        for place, stage in self.surrounding.items():
            ctx = replace(self._context(place), params=self.ctx.params)
            own = {slot: state.new[f"{ctx.name}/{slot}"] for slot in state.of_stage[ctx.name]}
            if (finished := stage.finish(outcome, own, ctx)) is not own:
                self._require_params(ctx.name, finished.values())
                state.propose(place, stage, finished, g, Scope(g.moves))
                note_origin(self.graph, ctx.name, finished.values())
        state.commit(g)
        if self.landing:
            self._watch(replace(g, ctx=self.ctx), *self.landing)
        state.finish(g, self.kind.held, _input(GRAD_SCALE) if self.kind.scaled else 0)
        return self.graph

    def _watch(self, g: Grads, update: Value, params: Value) -> None:
        """Show the stages that watch what this call writes, and put their numbers in the report."""
        grad, rest = Value(g.values.on(self.groups) | self.grad), {}
        for place, stage in enumerate(self.stages):
            if isinstance(stage, Watching):
                ctx = replace(self._context(place), params=params, grad=where(g.gate, grad, 0))
                rest[ctx.name] = stage.watch(update, ctx)
        if not rest:
            return
        # This mark says that the writes do not depend on the effects after it.
        self.ctx.effect("writes", attr=None)
        reports: dict[str, Value] = {}
        for name, measure in rest.items():
            reports |= measure()
            self._require_params(name, reports.values())
        gradient = None if self.reported else (self.unchanged or g).values
        self.state.new |= outcomes.watched(g, reports, gradient)
