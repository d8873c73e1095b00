"""A whole call as one custom operator, for `torch.compile` and other tracers.

The operator runs the eager call, with all its checks, when the graph runs.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from gradtx.compiler.program import Program
from gradtx.core.chain import Chain
from gradtx.core.plan import OVERRIDES, Plan
from gradtx.core.state import Lineage, State
from gradtx.internals import with_autograd
from gradtx.layout.match import as_pieces
from gradtx.layout.paths import flatten
from gradtx.runtime.request import Pieces, Request
from gradtx.runtime.tracking import UNREACHED
from gradtx_kernels.internals import CUDAGRAPH_UNSAFE, any_requires_grad

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(eq=False)
class _Site:
    """The parts of a traced call that an operator's arguments cannot hold, found by `key`."""

    key: str
    run: Callable[[Request], tuple[Pieces, State]]
    request: Any  # Without its chain and its tensors.
    plan: Plan
    program: Program
    present: list[bool]
    keywords: Any  # The pytree structure of the call's keywords.
    # The keywords' leaves, with `Tensor` or `float` in place of the operator's arguments.
    constants: list[Any]
    chain: Any  # A weak reference.
    differentiable: bool


_sites: WeakValueDictionary[str, _Site] = WeakValueDictionary()
_owners: WeakKeyDictionary[Chain, dict[str, _Site]] = WeakKeyDictionary()
_numbers = count()  # Not random, so that Inductor's cache serves the next run of a script.


def through_op(
    program: Program,
    request: Request,
    grads: Sequence[Any],
    params: Pieces,
    run: Callable[[Request], tuple[Pieces, State]],
) -> tuple[Pieces, State]:
    """Put the call into the graph being traced, which will call `run` on real tensors."""
    plan, tensors = request.state._plan, request.tensors
    leaves, keywords = flatten(dict(request.extra))
    constants = [
        Tensor if isinstance(x, Tensor) else float if isinstance(x, _SYMBOLIC) else x
        for x in leaves
    ]
    inputs = [
        *tensors.values(),
        *(_as_tensor(x) for x in leaves if isinstance(x, (Tensor, *_SYMBOLIC))),
    ]
    present = [grad is not None for grad in grads]
    dropped: Any = dict.fromkeys(("chain", "state", "tensors", "grads", "params", "then"))
    bare = replace(request, **dropped, extra={})
    sites = _owners.setdefault(request.chain, {})
    differentiable = torch.is_grad_enabled()
    facts = plan.key, program.kind, request.flushed, present, keywords, constants, differentiable
    description = repr(facts)
    key = sites[description].key if description in sites else str(next(_numbers))
    chain = weakref.ref(request.chain)
    site = _Site(key, run, bare, plan, program, present, keywords, constants, chain, differentiable)
    _sites[key] = sites[description] = site

    state, weights = dict(request.state._tensors), list(params)
    reads = [state[OVERRIDES], *(grad for grad in grads if grad is not None), *inputs]
    own = [tensor for name, tensor in state.items() if name != OVERRIDES]
    with torch.no_grad():
        if not request.donates:
            made = _step(reads + weights, own, key)
            state.update(zip(program.written, made, strict=False))
            results = made[len(program.written) :]
        else:
            results = [] if request.steps else _blank_results(site, weights)
            if request.steps:
                _donated_step(reads, own + weights, key)
            else:
                _donated_step(reads + weights, own + results, key)
            state |= {name: state[name].detach() for name in plan.marked}
    after = State(request.chain, plan, state, request.position, Lineage())
    if request.then:
        request.then(after)
    return results, after


def _as_tensor(n: Any) -> Tensor:
    """A symbolic number as a tensor. Multiplying ones keeps the graph from fixing its value."""
    dtype = torch.float64 if isinstance(n, torch.SymFloat) else torch.int64
    return n if isinstance(n, Tensor) else torch.ones((), dtype=dtype) * n


def _run(site: _Site, reads: list[Tensor], own: list[Tensor]) -> tuple[Sequence[Tensor], Any]:
    chain, layout = site.chain(), site.plan.layout
    rest, written = iter(reads), iter(own)
    state = {key: next(rest if key == OVERRIDES else written) for key in site.plan.tensors}
    grads = as_pieces(layout, [next(rest) if there else None for there in site.present])
    tensors = {i: next(rest) for i in chain.tensors}
    leaves = [
        next(rest) if x is Tensor else next(rest).item() if x is float else x
        for x in site.constants
    ]
    kind = site.program.kind
    weights = list(written if kind.donates and kind.steps else rest)
    params = as_pieces(layout, weights) if kind.has_params else None
    old, extra = State(chain, site.plan, state, 0, Lineage()), site.keywords.unflatten(leaves)
    request = replace(
        site.request,
        chain=chain,
        state=old,
        tensors=tensors,
        grads=grads,
        params=params,
        extra=extra,
    )
    if not (site.differentiable and (chain.schedules or chain.retraced or site.plan.trees)):
        with torch.no_grad():
            results, after = site.run(request)
        return results, after._tensors
    with with_autograd():
        results, after = site.run(request)
    if any_requires_grad([*results, *after._tensors.values()]):
        raise RuntimeError(UNREACHED)
    return results, after._tensors


def _blank_results(site: _Site, weights: Sequence[Tensor]) -> list[Tensor]:
    layout, results = site.plan.layout, []
    for buffer in site.program.results:
        group, dtype = layout.groups[buffer.group], buffer.dtype
        like = weights[layout.spans[buffer.group]] or [
            torch.empty_strided(x.shape, x.strides, device=group.device) for x in group.leaves
        ]
        results += [torch.empty_like(leaf, dtype=dtype) for leaf in like]
    return results


@torch.library.custom_op("gradtx::step", mutates_args=(), tags=(CUDAGRAPH_UNSAFE,))
def _step(reads: list[Tensor], state: list[Tensor], site: str) -> list[Tensor]:
    results, new = _run(_sites[site], reads, state)
    return [*(new[key] for key in _sites[site].program.written), *results]


@_step.register_fake
def _(reads: list[Tensor], state: list[Tensor], site: str) -> list[Tensor]:
    found = _sites[site]
    plan, program = found.plan, found.program
    old = dict(zip((key for key in plan.tensors if key != OVERRIDES), state, strict=True))
    weights = reads[len(reads) - len(plan.layout.leaves) :] if program.kind.has_params else []
    return [
        *(torch.empty_like(old[key]) for key in program.written),
        *_blank_results(found, weights),
    ]


@torch.library.custom_op("gradtx::donated_step", mutates_args=("writes",), tags=(CUDAGRAPH_UNSAFE,))
def _donated_step(reads: list[Tensor], writes: list[Tensor], site: str) -> None:
    results, _ = _run(_sites[site], reads, writes)
    for target, result in zip(writes[len(writes) - len(results) :], results, strict=True):
        target.copy_(result)
