"""Rules for one matrix, which run in batches, each on the one rank that owns it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradtx.core.context import Arguments, Context
from gradtx.core.grads import Grads
from gradtx.core.hyperparams import Hyperparam
from gradtx.core.kinds import OnOwners
from gradtx.core.stage import PerElement, Role, Row, Setup, Slot, Tensors, Values
from gradtx.internals import copy_on_write, is_untouched
from gradtx.layout import slices
from gradtx.layout.layout import Group, Layout
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages
from gradtx.transforms.axes import Reading, check_layout
from gradtx.transforms.batches import Batch, Form, batches_of
from gradtx.transforms.delivery import Delivery
from gradtx.transforms.matrices import Split, checked_numbers, checked_split, parts_of, stacks
from gradtx.transforms.rules import (
    ByLayout,
    Rule,
    as_result,
    options_of,
    saturated,
    users_rule,
    with_keys,
    without_autocast,
)
from gradtx.transforms.stacked import Stacker
from gradtx.transforms.starts import Moment, Starts, moment_of, named_starts
from gradtx_kernels.internals import any_requires_grad, eager, observed, values_of
from gradtx_kernels.memory import empty, picked, shares_memory

_AS_TENSORS = "{}\n{} gets {} as tensors of floats; fix one that must be an int with partial"


class _Survey:
    """A stage's matrices in one layout: their batches, and the moments of each."""

    def __init__(self, stage: "Matrixwise", layout: Layout, groups: Mapping[int, Group]) -> None:
        leaves = [leaf for group in groups.values() for leaf in group.leaves]
        found = stacks(layout, leaves, stage.layout, stage.dimension_numbers, stage.factory)
        parts = parts_of(layout, leaves, found, stage.split)
        forms = {
            x.number: Form(x.whole, found[x.number], parts[x.number], group.compute, group.device)
            for group in groups.values()
            for x in group.leaves
        }
        # For each form, and for each of its parts, the moments by name.
        self.moments = {
            form: [stage.moments_of((n, form.stack.fans[0]), form.dtype) for n in form.parts]
            for form in dict.fromkeys(forms.values())
            if 0 not in form.shape
        }
        matrices = [
            ((n, form.stack.fans[0]), own)
            for form, each in self.moments.items()
            for n, own in zip(form.parts, each, strict=True)
        ]
        # The moments that have a value for each element of a leaf, with their starts.
        self.like_leaves: dict[str, Any] = {
            name: first.start
            for name, first in (matrices[0][1] if matrices else {}).items()
            if all(x[name].is_elementwise(s) and x[name].start == first.start for s, x in matrices)
        }
        # Only kernels read and write narrow formats, so those cannot stay with the owner.
        self.in_chunks = self.like_leaves if stage.storage else {}
        kept = {x: sum(math.prod(y.shape) for y in self.kept(x).values()) for x in self.moments}
        self.batches, self.stacker = batches_of(layout, groups, forms, kept), Stacker(stage.batched)
        self.delivery = Delivery(layout, groups, self.batches)

    def of_matrices(self, form: Form) -> Iterator[tuple[int, str, str, Moment]]:
        """The part, name, key and description of each moment that is not like the leaves."""
        for part, moments in enumerate(self.moments[form]):
            for name, moment in moments.items():
                if name not in self.like_leaves:
                    yield part, name, f"{name}_{part}" if len(form.parts) > 1 else name, moment

    def kept(self, form: Form) -> dict[str, Moment]:
        """By key, each moment that the owner keeps, with its shape for one leaf."""
        height, starts = (form.stack.height,) * (form.stack.height > 1), self.like_leaves.items()
        whole = {name: Moment(form.shape, x) for name, x in starts if name not in self.in_chunks}
        parts = self.of_matrices(form)
        return whole | {key: x._replace(shape=height + x.shape) for _, _, key, x in parts}


@dataclass(frozen=True, eq=False, repr=False)
class Matrixwise(Rule, OnOwners):
    """The stage of a rule for one matrix.

    The owner keeps the moments. Only a narrow one lies in chunks, and travels with the gradient.
    """

    starts: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    layout: str | None = field(default=None, kw_only=True)
    dimension_numbers: Any = field(default=None, kw_only=True)
    split: Split = field(default=None, kw_only=True)
    per_leaf: Callable[[Tensor, Tensor], Tensor] | None = field(default=None, kw_only=True)
    batched: bool = field(default=True, kw_only=True)

    @property
    def has_moments(self) -> bool:  # type: ignore[override]
        """Always true, to force it after `shard_reduce`: one rank does the work for all."""
        return True

    @property
    def settings(self) -> dict[str, Any]:
        reading = {"layout": self.layout, "dimension_numbers": self.dimension_numbers}
        rare = {"split": self.split, "per_leaf": self.per_leaf}
        return super().settings | reading | {name: x for name, x in rare.items() if x}

    def structure(self) -> Any:
        return super().structure(), tuple(self.starts), self.layout, self.split

    def moments_of(self, shape: tuple[int, int], dtype: torch.dtype) -> dict[str, Moment]:
        return {
            name: moment_of(f"{self.factory}: the start of {name}", start, shape, dtype)
            for name, start in self.starts.items()
        }

    @cached_property
    def _surveys(self) -> ByLayout[_Survey]:
        return ByLayout()

    def _survey(self, layout: Layout, groups: Mapping[int, Group]) -> _Survey:
        return self._surveys.get(layout, lambda: _Survey(self, layout, groups))

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        survey, ranks = self._survey(setup.layout, setup.groups), setup.layout.topology.peers
        tensors, rows = self._first_batches(setup, survey), {}
        for b, (form, leaves, owner, _) in enumerate(survey.batches):
            mine = owner is None or (ranks and owner == ranks.rank)
            for key, (shape, start, *_) in survey.kept(form).items():
                batch, fill = f"{key}/{b}" if mine else None, None if callable(start) else start
                for place, leaf in enumerate(leaves):
                    rows[f"{key}/{leaf.path}"] = Row(
                        leaf.number, shape, form.dtype, owner, batch, place, fill
                    )
                if batch:
                    tensors[batch] = tensors[batch].view(len(leaves), *shape)
        chunks = {
            name: PerElement(start, self.least_bits) for name, start in survey.in_chunks.items()
        }
        return {**super().init(setup), **chunks, "batches": Tensors(tensors, True, rows)}

    def _first_batches(self, setup: Setup, survey: _Survey) -> dict[str, Tensor]:
        tensors = {}

        def start(b: int, leaves: Sequence[Tensor] | None) -> list[Tensor]:
            form, members = survey.batches[b][:2]
            inputs, count = form.stack.fans[0], len(members) * form.stack.height
            for name in (name for name in survey.like_leaves if name not in survey.in_chunks):
                blank = empty(len(members) * math.prod(form.shape), form.dtype, form.device)
                tensors[f"{name}/{b}"] = blank.fill_(survey.like_leaves[name])
            for part, _, key, moment in survey.of_matrices(form):
                if leaves and moment.reads:
                    matrices = form.stack.matrices(leaves[0]).split(form.parts, 1)[part]
                    made = torch.stack([moment.made(x) for x in matrices])
                else:
                    blank = torch.zeros((), dtype=form.dtype, device=form.device)
                    made = moment.made(blank.expand(form.parts[part], inputs))
                    made = made.expand(count, *moment.shape)
                tensors[f"{key}/{b}"] = made.to(form.dtype).clone(
                    memory_format=torch.contiguous_format
                )
            return []

        if any(x.reads for form in survey.moments for *_, x in survey.of_matrices(form)):
            survey.delivery.run(setup.layout, [_flat_params(setup, survey.delivery)], 0, start)
        else:
            for b in survey.delivery.own:
                start(b, None)
        return tensors

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        survey, numbers = self._survey(ctx.layout, ctx.groups), self.numbers(state)
        inputs = [
            saturated(g, self.power) if self.power else g.values,
            *map(state.__getitem__, survey.in_chunks),
            *self.leaf_values(ctx).values(),
        ]
        update, *moments = ctx.callback(
            partial(self._run, ctx, survey, list(numbers)),
            "it works on whole matrices",
            inputs,
            list(numbers.values()),
            outputs=1 + len(survey.in_chunks),
            whole=False,
            stacking=survey.delivery.orders,
        )
        counts = {name: x for name, x in numbers.items() if name == "count"}
        return g.with_values(update), counts | dict(zip(survey.in_chunks, moments, strict=True))

    def _run(self, ctx: Context, survey: _Survey, names: list[str], given: Arguments) -> Any:
        numbers = dict(zip(names, map(_collapsed, given.numbers), strict=True))
        state: dict[str, Tensor] = {}
        places = {leaf.number: i for i, leaf in enumerate(ctx.leaves)}
        counts = (
            _counts(self.factory, numbers.pop("count"), len(places)) if "count" in numbers else None
        )

        def work(b: int, leaves: Sequence[Tensor]) -> list[Tensor]:
            form, members = survey.batches[b][:2]
            at = [places[leaf.number] for leaf in members for _ in range(form.stack.height)]
            own = {name: picked(x, at).to(form.device) for name, x in numbers.items()}
            old = {key: given.state[f"{key}/{b}"] for key in survey.kept(form)}
            with without_autocast(form.device.type):
                results, new = self._on_batch(
                    survey, survey.batches[b], leaves, old, own, counts and [counts[i] for i in at]
                )
            # A step that finds a graph starts again or is refused, so it must have written nothing.
            hand_over = (
                state.update if any_requires_grad([*results, *new.values()]) else given.propose
            )
            hand_over({f"{key}/{b}": x for key, x in new.items()})
            return results

        return survey.delivery.run(ctx.layout, given.leaves, 1 + len(survey.in_chunks), work), state

    def _on_batch(
        self,
        survey: _Survey,
        batch: Batch,
        leaves: Sequence[Tensor],
        old: Mapping[str, Tensor],
        numbers: Mapping[str, Tensor],
        counts: list[int] | None,
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Run the rule on a batch. Returns the new stacked leaves, and changed kept moments."""
        form, names, path = batch.form, ["the update", *self.starts], batch.leaves[0].path
        lent = {key: copy_on_write(x) for key, x in old.items()}
        stacked = dict(zip([names[0], *survey.in_chunks, *self.leaf_keywords], leaves, strict=True))
        stacked |= {name: lent[name] for name in survey.like_leaves if name in lent}
        parts = zip(
            *(form.stack.matrices(x).split(form.parts, 1) for x in stacked.values()), strict=True
        )
        outputs: dict[str, list[Tensor]] = {name: [] for name in (names[0], *survey.like_leaves)}
        new: dict[str, Tensor] = {}

        def rule(args: Sequence[Tensor], keywords: Mapping[str, Any]) -> list[Tensor | None]:
            try:
                triples = zip(names, self.call(args, keywords), args, strict=True)
            except TypeError as error:
                if self.given:
                    error.args = (_AS_TENSORS.format(error, self.factory, ", ".join(self.given)),)
                raise
            return [
                None if x is y else as_result(self.factory, path, n, x, y) for n, x, y in triples
            ]

        for part, matrices in enumerate(parts):
            args = dict(zip(stacked, matrices, strict=True))
            own = [x[1:] for x in survey.of_matrices(form) if x[0] == part]
            args |= {name: lent[key].view(len(matrices[0]), *x.shape) for name, key, x in own}
            named = {**numbers, **{name: args[name] for name in self.leaf_keywords}}
            found = survey.stacker(rule, [args[name] for name in names], named, counts)
            args |= {name: x for name, x in zip(names, found, strict=True) if x is not None}
            new |= {key: args[name].reshape(old[key].shape) for name, key, _ in own}
            for name, results in outputs.items():
                results.append(args[name])
        for name, results in outputs.items():
            joined = results[0] if len(results) == 1 else torch.cat(results, 1)
            new[name] = form.stack.leaves(joined, form.shape)
        if per_leaf := self.per_leaf:

            def joining(args: Sequence[Tensor], _: Any) -> list[Tensor | None]:
                return [None, as_result(self.factory, path, names[0], per_leaf(*args), args[1])]

            _, new[names[0]] = survey.stacker(joining, [leaves[0], new[names[0]]], {}, None)  # type: ignore[assignment]
        return [new[name] for name in (names[0], *survey.in_chunks)], {
            key: _apart(new[key], leaves)
            for key, x in lent.items()
            if not (is_untouched(x) and new[key].is_set_to(x))
        }


def _collapsed(numbers: Tensor) -> Tensor:
    """One number in place of the leaves' equal ones, which saves `vmap` much of a small step."""
    at_hand = numbers.ndim and numbers.is_cpu and eager() and not numbers.requires_grad
    return numbers[0] if at_hand and len(set(numbers.tolist())) == 1 else numbers


def _apart(moment: Tensor, leaves: Sequence[Tensor]) -> Tensor:
    """A new moment, in other memory than the `leaves`, which the results will overwrite.

    It is contiguous, or the next pure step's products would round differently.
    """
    moment = moment.contiguous()
    return moment.clone() if shares_memory(moment, leaves) else moment


def _counts(stage: str, count: Tensor, leaves: int) -> list[int]:
    """Each leaf's count, as a Python int."""
    if observed():
        raise TypeError(
            f"{stage} takes count as a Python int, which a trace does not know; under vmap or "
            "grad, step outside the compiled function"
        )
    found = np.reshape(values_of(count), (-1, leaves if count.ndim else 1))
    if (found != found[0]).any():
        raise ValueError(f"{stage} takes count as a Python int, and the members' counts differ")
    return np.broadcast_to(found[0], leaves).astype(int).tolist()


def _flat_params(setup: Setup, delivery: Delivery) -> list[Tensor]:
    """For each group, this rank's share of its parameters, as a step's callback gets them."""
    flats, rest = [], iter(setup.params)
    for (i, group), order in zip(setup.groups.items(), delivery.orders, strict=True):
        own = [leaf.flat(next(rest)).to(group.compute) for leaf in group.leaves]
        own = slices.cut(group, own) if setup.layout.is_sliced(i) else own
        flats.append(torch.cat([own[place] for place in order]))
    return flats


@factory
def matrixwise(
    rule: Callable[..., Tensor | tuple[Tensor, ...]],
    moments: Starts = (),
    *,
    layout: Reading = None,
    split: Split = None,
    dimension_numbers: Any = None,
    per_leaf: Callable[[Tensor, Tensor], Tensor] | None = None,
    name: str | None = None,
    **hyperparams: Hyperparam,
) -> GradientTransformation:
    """A transform from a rule for one (out, in) matrix, which may be any torch code.

    Matrices of one shape run as a batch. On several ranks each has one owner, which alone does its
    work and keeps its state. Kernels and stacks of experts are read as `muon` reads them, and a
    vector is refused, so put it in a `partition` or under `masked`.

    Args:
        rule: `rule(g, *moments, **hyperparams)` returns the update and then the new moments. It
            may also name `param`, `grad` and `count`. That is a Python int, so that
            `if count % 10 == 0:` saves the work; reading it waits for the device.
        moments: Their names, for zeros of the matrix's shape; or a dict from names to functions
            that make the start, of any shape, from a matrix.
        layout: As for `muon`.
        split: From globs to a number of equal parts, or to their sizes, along the outputs. Each
            part is a matrix of its own, as the three in a fused QKV are.
        dimension_numbers: As `muon`'s `muon_weight_dimension_numbers`, for leaves of other forms.
        per_leaf: `per_leaf(g, update)` returns the final update of a whole leaf, for a formula that
            joins the leaf's several matrices.
        name: Of the stage. By default, of the function that defines `rule`, or of `rule` itself.
        **hyperparams: Floats, 0-d tensors or schedules. The rule uses them as 0-d tensors.

    >>> def polar(g):
    ...     u, _, v = torch.linalg.svd(g, full_matrices=False)
    ...     return u @ v
    >>> tx, g = gx.matrixwise(polar), torch.tensor([[3.0, 0.0], [0.0, 0.5]])
    >>> tx.update(g, tx.init(g))[0].diag()
    tensor([1., 1.])
    """
    starts = named_starts("matrixwise", moments)
    name = users_rule("matrixwise", rule, name, [*starts, *hyperparams])
    reading: Any = {"layout": check_layout(name, layout), "split": checked_split(name, split)}
    reading["dimension_numbers"] = checked_numbers(dimension_numbers)
    if per_leaf is not None and not callable(per_leaf):
        raise TypeError(f"{name}: per_leaf must be a function, not {type(per_leaf).__name__}")
    rule, options = options_of(rule)
    own = name, Role.OPTIMIZER, rule, with_keys(hyperparams), options
    return of_stages(Matrixwise(*own, starts=starts, per_leaf=per_leaf, **reading))
