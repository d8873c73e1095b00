"""What a stage can see and do beside the gradient and its own state."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gradtx.core.value import Operand, Value, lift
from gradtx.layout.layout import Group, Layout, Leaf
from gradtx_kernels import ir
from gradtx_kernels.ir import Elements, Node
from gradtx_kernels.kernel import IN_PASSING

# The answers of `Context.decide` are inputs whose indices count down from here, below those that a
# call brings.
_ANSWERS = -100


class Arguments(NamedTuple):
    """What a callback gets when it runs."""

    leaves: list[list[Tensor]]  # For each input, this rank's piece of every leaf.
    numbers: list[Tensor]  # 0-d, or with an entry for each of those leaves.
    state: dict[str, Tensor]  # The stage's own tensors. They must not be written to.
    structure: Any  # The structure of the pytree that held `state`, and its leaves' keys.
    keywords: Mapping[str, Any]
    # Hands over some of the new tensors before the callback returns. It may overwrite the old ones.
    propose: Callable[[Mapping[str, Tensor]], None]


# A callback. It returns the leaves of each output, and the stage's new tensors.
Function = Callable[[Arguments], tuple[Sequence[Sequence[Any]], Mapping[str, Tensor]]]


@dataclass(frozen=True, eq=False)
class Hook:
    """Python code that runs in the middle of a program."""

    stage: str
    why: str
    function: Function
    groups: tuple[int, ...]
    inputs: int
    outputs: int
    whole: bool  # Whether the function needs leaves in their shapes, rather than flat pieces.
    answer: int | None = None  # The program's input that the function sets, in place of outputs.
    # If set, the last number says whether the enclosing wrappers run the stage.
    when_due: bool = False
    # For each group, an order of its leaves. If given, they come end to end in one flat tensor.
    stacking: tuple[tuple[int, ...], ...] | None = None


class Kept(NamedTuple):
    """Where a summary that lasts from step to step lies: in one state tensor for each leaf."""

    keys: tuple[str | None, ...]  # That tensor's key for each of the group's leaves, or None.
    offsets: tuple[int, ...]


class Inner(Protocol):
    """One of a wrapper's inner chains, as a function of the gradient."""

    def __call__(
        self, g: Any, when: Operand = 1, params: Value | None = None, restarts: Value | None = None
    ) -> Any:
        """Run the chain where `when` holds. Elsewhere the result is zeros and its state is kept.

        The chain sees `params` as the parameters, and its state is reset where `restarts` holds.
        """


class Reduction(NamedTuple):
    """Which norm a reduction takes, and whether the values have been summed over data ranks."""

    ord: float
    reduced: bool  # If so, all data ranks have the same values, or a slice of them each.


@dataclass(frozen=True)
class Context:
    """What a stage sees while it is traced, and its way to ask for reductions and callbacks."""

    layout: Layout
    # Operations that every rank runs in this order, even if it has no use for their results.
    effects: list[Node]
    stored: Value  # The parameters as the caller holds them.
    params: Value  # The parameters that stages see: `stored`, or master weights.
    has_params: bool
    closes: bool  # Whether this call closes the window.
    step: Value  # The number of steps applied so far.
    scale: Value  # What the caller's gradients are scaled by.
    digest: Value  # A digest of the numbers that must be equal on all data ranks.
    streams: bool = False  # The gradients arrive one by one.
    reduced: bool = False  # Whether `shard_reduce` comes earlier in the chain.
    name: str = ""
    place: int | None = None  # The stage's place in the chain, or None if it is not masked.
    variant: Any = None  # What `Retraced.variant` gave, with its tensors as values.
    grad: Value | None = None  # The gradient as it was before the optimizer's first stage.
    runs: Value | None = None  # Whether the wrappers around the stage run it.
    inner: Sequence[Inner] = ()  # The inner chains, if the stage is a wrapper.

    @cached_property
    def groups(self) -> dict[int, Group]:
        """The leaf groups that reach the stage, by index."""
        everything = dict(enumerate(self.layout.groups))
        return everything if self.place is None else self.layout.selected(self.place)

    @cached_property
    def leaves(self) -> list[Leaf]:
        return [leaf for group in self.groups.values() for leaf in group.leaves]

    def per_group(self, function: Callable[[int, Group], Operand]) -> Value:
        return Value({i: lift(function(i, group)).at(i) for i, group in self.groups.items()})

    def per_leaf(self, function: Callable[[Leaf], float]) -> Value:
        leaves = sorted(self.leaves, key=lambda leaf: leaf.number)
        return Value(ir.vector(map(function, leaves), tuple(leaf.number for leaf in leaves)))

    def joined(self, value: Value) -> Value:
        """A number that differs from group to group, as one vector over the leaves."""
        members: dict[Node, set[int]] = defaultdict(set)
        for i, n in value.on(self.groups).items():
            members[n].update(self.groups[i].numbers)
        result, extent = next(iter(members), ir.constant(1)), self._extent
        for n, numbers in list(members.items())[1:]:
            result = ir.pointwise(
                "where", ir.vector((i in numbers for i in extent), extent), n, result
            )
        return Value(result)

    @cached_property
    def _extent(self) -> tuple[int, ...]:
        """The leaves that a reduction has entries for.

        With several ranks these are all leaves, as ranks must exchange vectors of one length.
        """
        if self.layout.topology.process_group:
            return self.layout.everywhere
        return tuple(sorted(leaf.number for leaf in self.leaves))

    def effect(self, op: str, *args: Node, attr: Hashable, extent: ir.Extent = None) -> Node:
        """Record an operation in `effects`, and return its node."""
        self.effects.append(ir.node(op, *args, attr=attr, extent=extent))
        return self.effects[-1]

    def written(self, new: Value, slot: Value) -> Value:
        """Return `new`. If gradients arrive one by one, store it in `slot` at once to free them."""

        def store(i: int, _: Group) -> Value:
            return Value(self.effect("store", new.at(i), attr=slot.at(i).attr, extent=Elements(i)))

        return self.per_group(store) if self.streams else new

    def measure(self, value: Value, ord: float, reduced: bool) -> list[Value]:
        """This rank's share of each leaf's norm, NaN count and inf count.

        They are 0 for the groups that the value lacks.
        """
        has = self.groups if isinstance(value.nodes, Node) else value.nodes
        parts = value.on(i for i in self.groups if i in has).items()
        measures = (ir.node("measure", n, attr=ord, extent=Elements(i)) for i, n in parts)
        fold = ir.node("fold", *measures, attr=Reduction(abs(ord), reduced), extent=self._extent)
        return [Value(ir.node("result", fold, attr=i, extent=self._extent)) for i in range(3)]

    def combine(
        self, norms: Value, sums: Sequence[Value], flag: Value, ord: float, tag: Hashable
    ) -> list[Value]:
        """Combine over all ranks. Returns the leaves' norms, each of `sums`, and every rank's flag.

        Equal nodes are merged, and ranks that hold different leaves must merge the same ones. So
        two of these operations merge only if their `tag` is equal.
        """
        args = [value.node for value in (norms, *sums, flag)]
        extents = [
            self._extent,
            *(None if n.extent is None else self._extent for n in args[1:-1]),
            self.layout.ranks,
        ]
        attr = Reduction(ord, self.reduced), tuple(extents), tag
        total = self.effect("combine", *args, attr=attr)
        return [Value(ir.node("result", total, attr=i, extent=e)) for i, e in enumerate(extents)]

    def leaf_norms(self, value: Value, ord: float = 2.0, in_passing: bool = False) -> Value:
        """The norm of each whole leaf, wherever its pieces lie.

        A 2-norm can be taken `in_passing`, by the pass that writes the step's results.
        """
        norms = self.measure(value, IN_PASSING if in_passing else ord, self.reduced)[0]
        return self.combine(norms, [], lift(0), ord, len(self.effects))[0]

    def sum_over_ranks(self, *numbers: Value) -> list[Value]:
        return self.combine(lift(0), numbers, lift(0), 1.0, len(self.effects))[1:-1]

    def totals(self, *values: Value) -> list[Value]:
        """The sum of all elements of each real value, for a stage after `shard_reduce`.

        Kernels take norms, and a sum is the 1-norm of the positive part less that of the negative.
        """

        def share(value: Value) -> Value:
            above, below = (self.measure(x.relu(), 1.0, self.reduced)[0] for x in (value, -value))
            return Value(ir.node("sum", (above - below).node))

        return self.sum_over_ranks(*map(share, values))

    def summarise(self, how: str, value: Node, elements: Elements, summary: Elements) -> Node:
        """Reduce `elements` into a summary, over all pieces. `how` is as in `Kernel.reduces`."""
        return self.effect("reduce", value, attr=(how, elements), extent=summary)

    def spread(self, value: Node, summary: Elements, elements: Elements) -> Node:
        """Broadcast a summary to `elements`, which may be the entries of a finer summary."""
        if not value.per_element:  # A number for each leaf needs no memory.
            return value
        stored = self.effect("summary", value, attr=self.layout.dtype_of(elements), extent=summary)
        return ir.node("spread", stored, extent=elements)

    def sum_over_data_ranks(self, *numbers: Value) -> list[Value]:
        """Each number's sum over data ranks. The same collective compares the ranks' `digest`."""
        total = self.effect("number_sum", *(x.node for x in (self.digest, *numbers)), attr=None)
        extents = enumerate(number.node.extent for number in numbers)
        return [Value(ir.node("result", total, attr=i, extent=extent)) for i, extent in extents]

    def send_to_data_ranks(self, value: Value, dtype: torch.dtype | None) -> tuple[Value, Value]:
        """Sum elements over data ranks, sending them as `dtype`.

        Returns what this rank sends, for the groups that need a sum, and every group's total.
        """
        sent, total = {}, value.on(self.groups)
        for i, group in self.groups.items():
            if group.sharding.reduce:
                wire = (group.compute.is_floating_point and dtype) or group.compute
                sent[i] = Value(total[i]).rounded(wire).node if wire != group.compute else total[i]
                total[i] = self.effect("data_sum", sent[i], attr=wire, extent=Elements(i))
        return Value(sent), Value(total)

    def callback(
        self,
        function: Function,
        why: str,
        inputs: Sequence[Value],
        numbers: Sequence[Value] = (),
        *,
        outputs: int = 1,
        whole: bool = True,
        when_due: bool = False,
        stacking: tuple[tuple[int, ...], ...] | None = None,
    ) -> list[Value]:
        """Run Python on real tensors. `why` finishes the sentence "It is not fused, as ...".

        Inside a wrapper the function runs on every step. With `when_due` it runs only when the
        wrapper runs the stage, and the host has to wait to learn that.
        """
        groups, due = tuple(self.groups), [self.runs] if when_due and self.runs is not None else []
        hook = Hook(
            self.name, why, function, groups, len(inputs), outputs, whole, None, bool(due), stacking
        )
        numbers = [*numbers, *due]
        args = [n for value in inputs for n in value.on(groups).values()]
        call = self.effect("callback", *args, *(number.node for number in numbers), attr=hook)
        return [
            Value({g: ir.node("result", call, attr=(i, g), extent=Elements(g)) for g in groups})
            for i in range(outputs)
        ]

    def decide(
        self,
        function: Callable[[Arguments], Any],
        what: str,
        inputs: Sequence[Value],
        numbers: Sequence[Value],
    ) -> Value:
        """Whether a user's function returns true on any rank. `what` names it in messages."""

        def run(given: Arguments) -> Any:
            answer = torch.as_tensor(function(given))
            if answer.ndim:
                raise ValueError(f"{what} must say yes or no, not {tuple(answer.shape)} times")
            return [answer != 0], {}

        groups, index = tuple(self.groups), _ANSWERS - len(self.effects)
        hook = Hook(self.name, f"it calls {what}", run, groups, len(inputs), 0, True, index)
        args = [n for value in inputs for n in value.on(groups).values()]
        call = self.effect("callback", *args, *(number.node for number in numbers), attr=hook)
        return self.sum_over_ranks(Value(ir.node("input", call, attr=index)))[0] > 0


def as_stored(value: Value, group: Group) -> Value:
    """The value, rounded to the dtype of the group's parameters."""
    return value if group.dtype == group.compute else value.rounded(group.dtype)
