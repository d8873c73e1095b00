"""Repeating a call: one native guard shows that what was decided for an earlier one holds."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtx.core.chain import Chain
from gradtx.core.state import State
from gradtx.distributed.process_group import has_peers
from gradtx.layout.match import Given
from gradtx.layout.paths import Tree, flatten
from gradtx.runtime.execution import Execution
from gradtx.runtime.inputs import Leaves, picker
from gradtx.runtime.request import Request
from gradtx.runtime.run import replayed
from gradtx_kernels import dispatch
from gradtx_kernels.internals import any_requires_grad, lookalike_test, observed, transformed

_KEPT = 32


class Repeat:
    """What was decided for a call."""

    def __init__(self, request: Request, grads: Leaves, params: Leaves) -> None:
        assert request.params
        self.program, self.inputs = request.compiled(grads)
        self.backend: Any = dispatch.choose(request.plan.layout.home)
        self.read_grads, self.read_params = _reader(request.grads), _reader(request.params)
        self.grads = picker(request.grads.match.first)
        self.params = picker(request.params.match.first)
        self.form = request.params._replace(leaves=())
        self.flat = isinstance(self.form.structure, tuple | None)
        self.fits = lookalike_test([*request.state.values(), *grads.tensors, *params.tensors])
        self.chain = request.chain  # Its key holds the ids of its functions.
        self.numbers = request.chain.numbers_for(request.plan, made_it=True)
        self.may_track = params.requires_grad


def repeated(
    chain: Chain,
    state: State,
    grad_tree: Tree,
    tree: Tree,
    kind: tuple[bool, bool, bool],
    numbers: Sequence[Any] | None = None,
) -> tuple[Tree, dict[str, Tensor]] | None:
    """The result and the new state, or None if this call differs from those that are remembered.

    `kind` says whether it steps, donates and is held. `numbers` take the place of the chain's.
    """
    plan, tensors = state._plan, state._tensors
    known: Repeat | None = plan.repeats.get((chain.key, kind))
    if known is None or chain.tensors:
        return None
    if not ((given := known.read_grads(grad_tree)) and (leaves := known.read_params(tree))):
        return None
    grads, params = known.grads(given), known.params(leaves)
    if (
        not known.fits(*tensors.values(), *grads, *params)
        or (known.may_track and torch.is_grad_enabled() and any(p.grad_fn for p in params))
        or (plan.layout.topology.started_alone and has_peers())
        or observed()
        or transformed()
        or dispatch.capturing(plan.layout.home)
    ):
        return None
    numbers = numbers or (known.numbers if chain is known.chain else chain.numbers_for(plan))
    run = Execution(plan, known.program, tensors, grads, params, numbers, known.inputs, {})
    if not replayed(run, known.backend, False):
        return None
    if pieces := run.results():
        pairs = zip(known.form.match.owners, leaves, strict=True)
        leaves = [leaf if owner is None else pieces[owner] for owner, leaf in pairs]
    elif known.flat:
        return tree.copy(), run.new
    return known.form.holding(leaves), run.new


def _reader(given: Given) -> Callable[[Tree], Sequence[Any] | None]:
    """From a tree to its leaves, if it has the structure of this one."""
    structure = given.structure
    if structure is None:
        return lambda leaves: leaves
    if type(structure) is tuple:
        return lambda x: [*x.values()] if type(x) is dict and tuple(x) == structure else None
    return lambda x: flat[0] if (flat := flatten(x))[1] == structure else None


def remember(request: Request, grads: Leaves, params: Leaves) -> None:
    """For a call that has just run, if it brought only trees, whose tensors needed no work."""
    assert request.params
    chain, plan, layout, match = (
        request.chain,
        request.plan,
        request.plan.layout,
        request.params.match,
    )
    bare = not (
        request.extra or request.scaler or request.intake or request.tensors or chain.schedules
    )
    plain = grads.plain and params.plain and not (grads.others or params.others)
    odd = request.grads.match.strangers or match.strangers or match.shared or layout.untied
    zeros = not request.steps and (request.held or None in match.owners)
    fixed = not (
        chain.retraced or layout.topology.process_group or plan.trees or layout.has_dtensors
    )
    if not (bare and plain and fixed and layout.fusable) or odd or zeros:
        return
    state = request.state.values()
    regular = any(fits(*state) for fits in plan.guards) and dispatch.choose(layout.home)
    if regular and not any_requires_grad([*state, *grads.tensors]):
        if len(plan.repeats) >= _KEPT:
            plan.repeats.clear()
        key = chain.key, (request.steps, request.donates, request.held)
        plan.repeats[key] = Repeat(request, grads, params)
