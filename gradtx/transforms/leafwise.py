"""Rules for one whole leaf, which may reduce along its dims."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor

from gradtx.core.context import Arguments, Context, Kept
from gradtx.core.grads import Grads
from gradtx.core.hyperparams import Hyperparam
from gradtx.core.kinds import Retraced, Variant
from gradtx.core.stage import KEPT, PerElement, Role, Setup, Slot, Tensors, Values
from gradtx.core.value import Value
from gradtx.internals import copy_on_write
from gradtx.layout.geometry import own_piece, whole_of
from gradtx.layout.layout import Layout, Leaf
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages
from gradtx.transforms.leaf_traces import Kind, arguments_of, traced
from gradtx.transforms.references import tests_types
from gradtx.transforms.rules import (
    ByLayout,
    Hyperparams,
    Rule,
    options_of,
    saturated,
    users_rule,
    with_keys,
)
from gradtx.transforms.shaped import Unfusable
from gradtx.transforms.starts import Moment, Starts, moment_of, named_starts
from gradtx.transforms.templates import filled_in, per_leaf, templates
from gradtx.transforms.traces import Traces
from gradtx.transforms.unfused import FlatRootAtZero, as_result, without_autocast
from gradtx.transforms.watching import Watcher
from gradtx_kernels import ir

Describe = Callable[..., dict[str, Moment]]  # From a leaf's shape, dtype and the options.


class _Survey:
    """A stage's leaves in one layout: their kinds, and the moments of each."""

    def __init__(self, stage: "Leafwise", layout: Layout, groups: Sequence[int]) -> None:
        self.kinds: dict[int, Kind] = {}  # By leaf number.
        for group in map(layout.groups.__getitem__, groups):
            for leaf in group.leaves:
                options = stage.reading(layout, leaf, **stage.options) if stage.reading else {}
                self.kinds[leaf.number] = Kind(leaf.whole, group.compute, tuple(options.items()))
        describe = stage.describe or (lambda *_, **__: {})
        distinct = dict.fromkeys(self.kinds.values())
        self.moments = {x: describe(x.shape, x.dtype, **stage.options) for x in distinct}
        self.in_chunks: dict[str, float] = {}  # The moments that lie in chunks, with their starts.
        for name, first in next(iter(self.moments.values()), {}).items():
            own = [(kind, found.get(name)) for kind, found in self.moments.items()]
            if all(
                x and x.is_elementwise(kind.shape) and x.start == first.start for kind, x in own
            ):
                self.in_chunks[name] = first.start  # type: ignore[assignment]
        self.arguments = {x: arguments_of(own, self.in_chunks) for x, own in self.moments.items()}
        self.traces = Traces((stage.rule, *filter(callable, stage.options.values())))


@dataclass(frozen=True, eq=False, repr=False)
class Leafwise(Rule, Retraced):
    """The stage of a rule for one whole leaf.

    A moment of the leaf's shape lies in chunks. Any other is whole on every rank.
    """

    describe: Describe | None = field(default=None, kw_only=True)
    # From the layout, a leaf and the options: more keywords for the rule. It may refuse the leaf.
    reading: Callable[..., dict[str, Hashable]] | None = field(default=None, kw_only=True)

    @property
    def has_moments(self) -> bool:  # type: ignore[override]
        return self.describe is not None

    def structure(self) -> Any:
        return super().structure(), [v for v in self.options.values() if not callable(v)]

    def key(self) -> Any:
        return super().key(), id(self.describe), id(self.reading)

    @cached_property
    def _surveys(self) -> ByLayout[_Survey]:
        return ByLayout()

    def _survey(self, layout: Layout, groups: Mapping[int, Any]) -> _Survey:
        return self._surveys.get(layout, lambda: _Survey(self, layout, list(groups)))

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        survey, tensors = self._survey(setup.layout, setup.groups), {}
        leaves = (leaf for group in setup.groups.values() for leaf in group.leaves)
        for leaf, piece in zip(leaves, setup.params, strict=False):
            kind = survey.kinds[leaf.number]
            for name, moment in survey.moments[kind].items():
                if name not in survey.in_chunks:
                    values = piece.new_zeros((), dtype=kind.dtype).expand(kind.shape)
                    if moment.reads:
                        values = whole_of(setup.layout, leaf, piece.to(kind.dtype))
                    tensors[f"{name}/{leaf.path}"] = _wide(moment.made(values), moment, kind.dtype)
        chunks = {
            name: PerElement(start, self.least_bits) for name, start in survey.in_chunks.items()
        }
        return {**super().init(setup), **chunks, "moments": Tensors(tensors, whole=True)}

    def variant(self, layout: Layout, place: int) -> Variant:
        survey = self._surveys.get(
            layout, lambda: _Survey(self, layout, list(layout.selected(place)))
        )
        return survey.traces.current(partial(self._trace, survey))

    def _trace(self, survey: _Survey) -> list[ir.Node] | str:
        """The roots for each kind of leaf, end to end; or why the rule cannot be fused."""
        numbers = [*self.given, *self.wants & {"count"}]
        if tests_types(self.rule):
            return "it tests the type of a value"
        try:
            return [
                root
                for kind, moments in survey.arguments.items()
                if math.prod(kind.shape)
                for root in traced(self.call, kind, moments, numbers, self.leaf_keywords)
            ]
        except Unfusable as why:
            return str(why)
        except Exception as error:  # A faulty rule will raise again when it runs on real tensors.
            return f"it needs real tensors ({error})"

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        survey, numbers = self._survey(ctx.layout, ctx.groups), self.numbers(state)
        leaves = {("g",): saturated(g, self.power) if self.power else g.values}
        leaves |= {("moment", name): state[name] for name in survey.in_chunks}  # type: ignore[misc]
        leaves |= self.leaf_values(ctx)  # type: ignore[arg-type]
        counts = {name: x for name, x in numbers.items() if name == "count"}
        if isinstance(roots := ctx.variant[0], str):
            run = partial(self._run, ctx, survey, list(numbers))
            outputs = 1 + len(survey.in_chunks)
            new = ctx.callback(run, roots, [*leaves.values()], [*numbers.values()], outputs=outputs)
            return g.with_values(new[0]), counts | dict(zip(survey.in_chunks, new[1:], strict=True))
        new, kept = _fused(ctx, survey, leaves | numbers)
        moments = dict(zip(survey.in_chunks, new[1:], strict=True))
        return g.with_values(new[0]), counts | moments | {KEPT: kept}

    def _run(self, ctx: Context, survey: _Survey, names: list[str], given: Arguments) -> Any:
        """Run the rule unfused, on real tensors. Each rank gathers each leaf in turn."""
        outputs: list[list[Tensor]] = [[] for _ in range(1 + len(survey.in_chunks))]
        state: dict[str, Tensor] = {}
        for i, (leaf, *pieces) in enumerate(zip(ctx.leaves, *given.leaves, strict=True)):
            new = pieces
            if math.prod(leaf.whole):
                pairs = zip(names, given.numbers, strict=True)
                numbers = {name: (x[i] if x.ndim else x).to(pieces[0].device) for name, x in pairs}
                wholes = [whole_of(ctx.layout, leaf, piece) for piece in pieces]
                found, own = self._run_on(leaf, survey, wholes, numbers, given.state)
                new, state = [own_piece(leaf, x) for x in found], state | own
            for output, x in zip(outputs, new, strict=False):
                output.append(x)
        return outputs, state

    def _run_on(
        self, leaf: Leaf, survey: _Survey, wholes: list[Tensor], numbers: Any, state: Any
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        kind = survey.kinds[leaf.number]
        rest = (x.to(kind.dtype) for x in wholes)
        old, arguments = [next(rest)], survey.arguments[kind]
        for name, shape, at in arguments:
            if at is None:
                old.append(next(rest))
            else:
                flat = copy_on_write(state[f"{name}/{leaf.path}"]).reshape(-1)
                old.append(flat[at : at + math.prod(shape)].view(shape))
        keywords = numbers | dict(kind.options) | dict(zip(self.leaf_keywords, rest, strict=True))
        with without_autocast(old[0].device.type), FlatRootAtZero():
            results = self.call(old, keywords)
        names = "the update", *(x.name for x in arguments)
        update, *new = map(partial(as_result, self.factory, leaf.path), names, results, old)
        pairs, own = list(zip(arguments, new, strict=True)), {}
        for name, parts in groupby(
            (x for x in pairs if x[0].offset is not None), lambda x: x[0].name
        ):
            flat = torch.cat([x.reshape(-1) for _, x in parts])
            own[f"{name}/{leaf.path}"] = flat.view(survey.moments[kind][name].shape)
        return [update, *(x for argument, x in pairs if argument.offset is None)], own


def _wide(start: Tensor, moment: Moment, dtype: torch.dtype) -> Tensor:
    """Cast a moment's start for the state. gradtx's `whole` moments are real for any leaf."""
    if moment.whole:
        return start.real.contiguous()
    return start.to(dtype if start.is_complex() else dtype.to_real())


def _fused(
    ctx: Context, survey: _Survey, given: Mapping[Any, Value]
) -> tuple[list[Value], dict[ir.Node, ir.Node]]:
    """The fused rule's results: the update and moments in chunks, and new summaries by old."""
    (roots, captured), by_kind = ctx.variant, {}
    rest = iter(roots)
    for kind, arguments in survey.arguments.items():
        count = 1 + len(arguments) + sum(x.offset is not None for x in arguments)
        by_kind[kind] = list(islice(rest, count if math.prod(kind.shape) else 0))
    results: list[dict[int, ir.Node]] = [{} for _ in range(1 + len(survey.in_chunks))]
    kept: dict[ir.Node, ir.Node] = {}
    for i, group in ctx.groups.items():

        def source(n: ir.Node, i: int = i) -> ir.Node:
            return (captured if n.op == "captured" else given)[n.attr].at(i)

        def place_of(parts: Sequence[Any], group: Any = group) -> Kept:
            pairs = zip(group.leaves, parts, strict=True)
            keys = tuple(part and f"{ctx.name}/{part[0]}/{leaf.path}" for leaf, part in pairs)
            return Kept(keys, tuple(part[1] if part else 0 for part in parts))

        kinds = [survey.kinds[leaf.number] for leaf in group.leaves]
        for template, members in templates(ctx, group, [by_kind[kind] for kind in kinds]):
            update, *new = filled_in(ctx, i, template, members, source, place_of)
            pairs = list(zip(survey.arguments[kinds[next(iter(members))]], new, strict=False))
            kept |= dict(
                zip(new[len(pairs) :], (n for x, n in pairs if x.offset is not None), strict=True)
            )
            chosen = per_leaf(group, [place in members for place in range(len(kinds))])
            elements = update, *(n for x, n in pairs if x.offset is None)
            for result, n in zip(results, elements, strict=True):
                result[i] = ir.pointwise("where", chosen, n, result.get(i, n))
        # A group whose leaves are all empty has no template, so its inputs pass through.
        for result, value in zip(results, given.values(), strict=False):
            result.setdefault(i, value.at(i))
    return list(map(Value, results)), kept


def leaf_rule(
    name: str,
    rule: Callable[..., Tensor | tuple[Tensor, ...]],
    hyper: Hyperparams,
    options: Mapping[str, Any] | None = None,
    role: Role = Role.OPTIMIZER,
    **traits: Any,
) -> GradientTransformation:
    """A transform from one of gradtx's own leaf rules. `traits` are more fields of `Leafwise`."""
    return of_stages(Leafwise(name, role, rule, hyper, options or {}, **traits))


def _users_moments(
    what: str, starts: Any, shape: tuple[int, ...], dtype: torch.dtype, /, **_: Any
) -> Any:
    return {
        name: moment_of(f"{what}: the start of {name}", start, shape, dtype)
        for name, start in starts.items()
    }


@factory
def leafwise(
    rule: Callable[..., Tensor | tuple[Tensor, ...]],
    moments: Starts = (),
    *,
    reports: Sequence[str] = (),
    name: str | None = None,
    **hyperparams: Hyperparam,
) -> GradientTransformation:
    """A transform from a rule for one whole leaf, fused with its neighbours.

    It is called as the rule of `elementwise` is. It may also read shapes, branch on them, and take
    a `sum`, `mean`, `amax`, `amin` or `norm` over the leaf or along any dims. Those work on a
    leaf's pieces where they lie. With any other function of torch it runs unfused, on gathered
    leaves, and `explain` says why.

    Args:
        rule: `rule(g, *moments, **hyperparams)` returns the update and then the new moments. It
            may also name `param`, `grad` and `count`.
        moments: Their names, for zeros of the leaf's shape; or a dict from names to functions that
            make the start from a leaf.
        reports: With these names the rule only watches. It gets the step's final update, and the
            new weights as `param`, and returns a number for each name, for `Report.tracked`.
        name: Of the stage. By default, of the function that defines `rule`, or of `rule` itself.
        **hyperparams: Floats, 0-d tensors or schedules. The rule uses them as 0-d tensors.

    >>> def by_row(g, v, *, beta):
    ...     v = beta * v + (1 - beta) * g.square().mean(-1, keepdim=True)
    ...     return g / v.sqrt(), v
    >>> tx = gx.leafwise(by_row, {"v": lambda p: p.new_zeros(len(p), 1)}, beta=0.0)
    >>> tx.update(torch.tensor([[1.0, 7.0]]), tx.init(torch.zeros(1, 2)))[0]
    tensor([[0.2000, 1.4000]])
    """
    starts = named_starts("leafwise", moments)
    reports = (reports,) if isinstance(reports, str) else tuple(reports)
    name = users_rule("leafwise", rule, name, [*starts, *reports, *hyperparams])
    (rule, options), given = options_of(rule), with_keys(hyperparams)
    if reports and (starts or given):
        raise ValueError(
            f"{name} reports, and stays out of checkpoints, so it can have no moments or "
            "hyperparameters; fix its numbers with partial"
        )
    if reports:
        return of_stages(Watcher(name, Role.WATCH, rule, given, options, reports=reports))
    describe = partial(_users_moments, name, starts) if starts else None
    return leaf_rule(name, rule, given, options, describe=describe)
