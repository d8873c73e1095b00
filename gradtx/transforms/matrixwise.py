"""Rules for one matrix, which run in batches, each on the one rank that owns it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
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
from gradtx.core.stage import PerElement, Role, Setup, Slot, Values
from gradtx.internals import copy_on_write, is_untouched, untraced
from gradtx.layout.layout import Group, Layout
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages
from gradtx.transforms.axes import Reading, check_layout
from gradtx.transforms.batches import Batch, Form
from gradtx.transforms.matrices import Split, checked_numbers, checked_split, parts_of, stacks
from gradtx.transforms.matrix_survey import Survey
from gradtx.transforms.mixing import SHAPE, first_mixed
from gradtx.transforms.rules import (
    ByLayout,
    Rule,
    options_of,
    saturated,
    users_rule,
    with_keys,
)
from gradtx.transforms.stacked import Calling, Results, Stacker
from gradtx.transforms.starts import Moment, Starts, moment_of, named_starts
from gradtx.transforms.unfused import FlatRootAtZero, as_result, without_autocast
from gradtx_kernels.internals import any_requires_grad, eager, observed, values_of
from gradtx_kernels.memory import picked, shares_memory
from gradtx_kernels.tensors import reshaped

_UPDATE = "the update"  # Its name among the moments, and in messages.
_AS_TENSORS = "{}\n{} gets {} as tensors of floats; fix one that must be an int with partial"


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
    calling: Calling = field(default="vmap", kw_only=True)

    @property
    def has_moments(self) -> bool:  # type: ignore[override]
        """Always true, to force it after `shard_reduce`: one rank does the work for all."""
        return True

    @property
    def settings(self) -> dict[str, Any]:
        reading = {"layout": self.layout, "dimension_numbers": self.dimension_numbers}
        rare = {"split": self.split, "per_leaf": self.per_leaf, "batched": self.calling == "once"}
        return super().settings | reading | {name: x for name, x in rare.items() if x}

    def structure(self) -> Any:
        return super().structure(), tuple(self.starts), self.layout, self.split

    def _moments_of(self, shape: tuple[int, int], dtype: torch.dtype) -> dict[str, Moment]:
        return {
            name: moment_of(f"{self.factory}: the start of {name}", start, shape, dtype)
            for name, start in self.starts.items()
        }

    @cached_property
    def _surveys(self) -> ByLayout[Survey]:
        return ByLayout()

    @cached_property
    def _rule_stacker(self) -> Stacker:
        return Stacker(self.calling)

    @cached_property
    def _leaf_stacker(self) -> Stacker:
        return Stacker("vmap")

    @cached_property
    def _tried(self) -> set[torch.dtype]:
        """The dtypes in which a batched rule has kept its matrices apart."""
        return set()

    def _survey(self, layout: Layout, groups: Mapping[int, Group]) -> Survey:
        def survey() -> Survey:
            leaves = [leaf for group in groups.values() for leaf in group.leaves]
            found = stacks(layout, leaves, self.layout, self.dimension_numbers, self.factory)
            parts = parts_of(layout, leaves, found, self.split)
            forms = {
                x.number: Form(x.whole, found[x.number], parts[x.number], y.compute, y.device)
                for y in groups.values()
                for x in y.leaves
            }
            return Survey(layout, groups, forms, self._moments_of, bool(self.storage))

        return self._surveys.get(layout, survey)

    def _refuse_mixing(self, dtype: torch.dtype) -> None:
        def on_batch(g: Tensor, moments: Sequence[Tensor], count: int) -> Sequence[Tensor]:
            named = dict.fromkeys(self.given, g.real.new_full((), 0.5))
            named |= {name: g.roll(1, 2) for name in self.leaf_keywords}
            counts = [count] * len(g) if "count" in self.wants else None
            found = self._rule_stacker(partial(self._on_matrix, ""), [g, *moments], named, counts)
            return [old if x is None else x for x, old in zip(found, [g, *moments], strict=True)]

        try:
            with untraced(), without_autocast("cpu"):
                mixed = first_mixed(on_batch, self._moments_of(SHAPE, dtype), dtype)
        except Exception as error:
            raise ValueError(
                f"{self.factory} has batched=True, and fails on a trial batch of small matrices on "
                f"the CPU ({error}); if it needs its real shapes or device, drop batched=True and "
                "write the rule for one matrix"
            ) from error
        if mixed is not None:
            raise ValueError(
                f"{self.factory} has batched=True, and {[_UPDATE, *self.starts][mixed]} of one "
                "matrix depends on the others in its batch; reduce over dims (1, 2) alone, or drop "
                "batched=True and write the rule for one matrix"
            )

    def init(self, setup: Setup) -> Mapping[str, Slot]:
        survey = self._survey(setup.layout, setup.groups)
        if self.calling == "once" and survey.batches:
            if (dtype := survey.batches[0].form.dtype) not in self._tried:
                self._refuse_mixing(dtype)
            self._tried.add(dtype)
        chunks = {name: PerElement(x, self.least_bits) for name, x in survey.in_chunks.items()}
        return {**super().init(setup), **chunks, "batches": survey.first_moments(setup)}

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

    def _run(self, ctx: Context, survey: Survey, names: list[str], given: Arguments) -> Any:
        numbers = dict(zip(names, map(_collapsed, given.numbers), strict=True))
        count, state = numbers.pop("count", None), dict[str, Tensor]()
        counts = None if count is None else _counts(self.factory, count, len(ctx.leaves))

        def work(b: int, leaves: Sequence[Tensor]) -> list[Tensor]:
            batch, at = survey.batches[b], survey.places[b]
            own = {name: picked(x, at).to(batch.form.device) for name, x in numbers.items()}
            old = {key: given.state[f"{key}/{b}"] for key in survey.kept[batch.form]}
            on_stack = partial(self._rule_stacker, counts=counts and [counts[i] for i in at])
            # The mode slows every operation, so it is left out where no derivative is taken.
            plain = eager() and not any_requires_grad([*leaves, *old.values(), *own.values()])
            roots = nullcontext() if plain else FlatRootAtZero()
            with without_autocast(batch.form.device.type), roots:
                results, new = self._on_batch(survey, on_stack, batch, leaves, old, own)
            # A step that finds a graph starts again or is refused, so it must have written nothing.
            hand_over = (
                state.update if any_requires_grad([*results, *new.values()]) else given.propose
            )
            hand_over({f"{key}/{b}": x for key, x in new.items()})
            return results

        return survey.delivery.run(ctx.layout, given.leaves, 1 + len(survey.in_chunks), work), state

    def _on_batch(
        self,
        survey: Survey,
        on_stack: Callable[..., Results],
        batch: Batch,
        leaves: Sequence[Tensor],
        old: Mapping[str, Tensor],
        numbers: Mapping[str, Tensor],
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Run the rule on a batch. Returns the new stacked leaves, and changed kept moments."""
        form, names, path = batch.form, [_UPDATE, *self.starts], batch.leaves[0].path
        lent = {key: copy_on_write(x) for key, x in old.items()}
        stacked = dict(zip([_UPDATE, *survey.in_chunks, *self.leaf_keywords], leaves, strict=True))
        stacked |= {name: lent[name] for name in survey.like_leaves if name in lent}
        parts = zip(*map(form.matrices, stacked.values()), strict=True)
        outputs: dict[str, list[Tensor]] = {name: [] for name in (_UPDATE, *survey.like_leaves)}
        new: dict[str, Tensor] = {}
        for matrices, own in zip(parts, survey.of_parts[form], strict=True):
            args, height = dict(zip(stacked, matrices, strict=True)), matrices[0].shape[0]
            args |= {name: reshaped(lent[key], (height, *x.shape)) for name, key, x in own}
            named = {**numbers, **{name: args[name] for name in self.leaf_keywords}}
            found = on_stack(partial(self._on_matrix, path), [args[x] for x in names], named)
            args |= {name: x for name, x in zip(names, found, strict=True) if x is not None}
            new |= {key: reshaped(args[name], old[key].shape) for name, key, _ in own}
            for name, results in outputs.items():
                results.append(args[name])
        new |= {name: form.leaves(results) for name, results in outputs.items()}
        if self.per_leaf:
            new[_UPDATE] = self._joined(path, leaves[0], new[_UPDATE])
        return [new[name] for name in (_UPDATE, *survey.in_chunks)], {
            key: _apart(new[key], leaves)
            for key, x in lent.items()
            if not (is_untouched(x) and new[key].is_set_to(x))
        }

    def _on_matrix(self, path: str, args: Sequence[Tensor], keywords: Mapping[str, Any]) -> Results:
        try:
            triples = zip((_UPDATE, *self.starts), self.call(args, keywords), args, strict=True)
        except TypeError as error:
            if self.given:
                error.args = (_AS_TENSORS.format(error, self.factory, ", ".join(self.given)),)
            raise
        return [None if x is y else as_result(self.factory, path, n, x, y) for n, x, y in triples]

    def _joined(self, path: str, g: Tensor, update: Tensor) -> Any:
        """`per_leaf` of each of some stacked leaves."""

        def on_leaf(args: Sequence[Tensor], _: Any) -> Results:
            assert self.per_leaf
            return [None, as_result(self.factory, path, _UPDATE, self.per_leaf(*args), args[1])]

        return self._leaf_stacker(on_leaf, [g, update], {}, None)[1]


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


@factory
def matrixwise(
    rule: Callable[..., Tensor | tuple[Tensor, ...]],
    moments: Starts = (),
    *,
    layout: Reading = None,
    split: Split = None,
    dimension_numbers: Any = None,
    per_leaf: Callable[[Tensor, Tensor], Tensor] | None = None,
    batched: bool = False,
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
        batched: The rule is written for a batch, which saves `vmap`'s time on small matrices. Each
            tensor gains a first dim, and hyperparameters broadcast along it with two dims of 1.
            `init` tries it on a small batch, and refuses it if it fails or mixes the matrices.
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
    calling: Calling = "once" if batched else "vmap"
    return of_stages(Matrixwise(*own, starts=starts, per_leaf=per_leaf, calling=calling, **reading))
