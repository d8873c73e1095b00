"""A fast path for repeated `init` of a small tree, which meta-learning calls on every step."""

from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from gradtx.core.chain import Chain
from gradtx.core.plan import NUMBERS, plans
from gradtx.core.stage import Role
from gradtx.core.state import Lineage, State
from gradtx.layout.build import Options
from gradtx.layout.paths import Tree, flatten
from gradtx.transformation.initialise import initialise
from gradtx.transformation.slots import for_each_member
from gradtx_kernels.internals import observed, values_at_hand
from gradtx_kernels.tensors import PLAIN

_LEAVES, _BYTES = 256, 1 << 20  # Beyond these, steps cost far more than `init`.


class _Blank(NamedTuple):
    """A cached first state, in which every tensor but `NUMBERS` is zeros."""

    outline: Any  # The tree's structure, and its leaves' shapes, strides, dtypes and devices.
    plan: str  # The plan's key. The plan itself may refer to the chain, and so keep it alive.
    numbers: np.ndarray


_last: WeakKeyDictionary[Chain, _Blank] = WeakKeyDictionary()


def reinitialise(chain: Chain, params: Tree, options: Options) -> State:
    """`initialise`, but reusing the chain's last plan for a tree like the last one."""
    leaves, spec = flatten(params)
    if not _is_simple(chain, options, leaves):
        return initialise(chain, params, options)
    # The spec has the containers' types, and the repr the order of their keys.
    outline = [spec, repr(spec.unflatten(range(len(leaves)))), options.tied_grads]
    outline += [(type(x), x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in leaves]
    if (blank := _last.get(chain)) and blank.outline == outline and (plan := plans.get(blank.plan)):
        plan.follow_backend()
        tensors = {
            key: torch.zeros(shape, dtype=dtype, device=device)
            for key, (shape, dtype, device) in plan.tensors.items()
        }
        tensors[NUMBERS] = torch.from_numpy(blank.numbers).clone()
        return State(chain, plan, for_each_member(tensors, leaves), 0, Lineage())
    plan = (state := initialise(chain, params, options))._plan
    numbers = values_at_hand(state._tensors[NUMBERS])
    blank_start = not (plan.trees or plan.layout.frozen) and all(x.start == 0 for x in plan.chunks)
    if numbers is not None and blank_start:
        _last[chain] = _Blank(outline, plan.key, numbers.reshape(-1, numbers.shape[-1])[0])
    return state


def _is_simple(chain: Chain, options: Options, leaves: list[Any]) -> bool:
    """Whether the tree is small and its outline alone decides the plan.

    That rules out selectors, ranks, ties, and tensors in the chain.
    """
    given = options.frozen, options.mesh, options.placements, options.pipeline
    if observed() or chain.tensors or any(x is not None for x in given) or options.ties != ():
        return False
    if len(leaves) > _LEAVES or any(x.masks or x.role is Role.REDUCE for x in chain.stages):
        return False
    ranges = []
    for leaf in leaves:
        x = torch.func.debug_unwrap(leaf) if isinstance(leaf, Tensor) else leaf
        if type(x) not in PLAIN or x.is_nested or x.layout != torch.strided:
            return False
        if not (x.is_contiguous() and (start := x.data_ptr())):
            return False
        ranges.append((start, start + x.nbytes))
    small = sum(end - start for start, end in ranges) <= _BYTES
    return small and all(a[1] <= b[0] for a, b in pairwise(sorted(ranges)))
