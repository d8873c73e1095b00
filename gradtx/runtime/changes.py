"""Refusing a call if something that `init` relied on has changed since."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from gradtx.core.plan import NUMBERS, POSITION, Plan
from gradtx.distributed.dtensors import local
from gradtx.distributed.process_group import has_peers
from gradtx.internals import require
from gradtx.layout.aliasing import identity
from gradtx.layout.layout import Layout
from gradtx.layout.match import Given
from gradtx.layout.paths import Tree, is_flat
from gradtx.layout.ties import refuse_untied
from gradtx.layout.walk import by_path
from gradtx_kernels.internals import observed, values_of

_PARTED = (
    "init found one tensor under {}, and they now differ; keep them one tensor, or pass "
    "find_ties=False to init if they are two weights"
)


def refuse_changes(layout: Layout, params: Tree, overwrites: bool) -> None:
    """Refuse parameters frozen or unfrozen since `init`, or donating one tensor as two weights.

    It takes the caller's own tree, since a graph no longer knows what was an `nn.Parameter`.
    """
    if layout.untied and overwrites:
        refuse_untied(layout, params)
    if not layout.requires_grad or params is None:
        return
    flat = not torch.compiler.is_dynamo_compiling() and is_flat(params)
    leaves = params if flat and layout.requires_grad.keys() <= params.keys() else by_path(params)
    for name, before in layout.requires_grad.items():
        leaf = leaves.get(name)
        if getattr(leaf, "requires_grad", before) != before and isinstance(
            leaf, torch.nn.Parameter
        ):
            raise ValueError(
                f"{name!r} was {'frozen' if before else 'unfrozen'} after init; call init again, "
                "and carry the state over with load_state_dict(new, state_dict(old), strict=False)"
            )


def refuse_new_peers() -> None:
    """Refuse a `shard_reduce` chain that was initialised before the other ranks were known."""
    if has_peers():
        raise RuntimeError(
            "init was called before init_process_group, so shard_reduce would leave the other "
            "ranks out; call init, or make the optimizer, after it"
        )


def refuse_parted(layout: Layout, params: Given) -> None:
    """Refuse tied names whose values differ. Equal copies, as after `tree_map`, are fine."""
    for i in params.match.shared:
        leaf, (first, *others) = layout.leaves[i], params.match.places[i]
        for place in (x for x in others if params.match.paths[x] not in leaf.apart):
            a, b = params.leaves[first], params.leaves[place]
            if a is b or not isinstance(b, Tensor) or identity(a) == identity(b):
                continue
            if a.shape != b.shape or a.device != b.device:
                raise ValueError(_PARTED.format(leaf.names))
            a, b = local(a).detach(), local(b).detach()
            same = ((a == b) | (a.isnan() & b.isnan())).all()
            # A compiler prints the message into generated source, so it must hold no leaf name.
            if observed():
                require(same, _PARTED.format("tied names"))
            elif not (same.is_meta or np.all(values_of(same))):
                raise ValueError(_PARTED.format(leaf.names))


def refuse_moved_window(plan: Plan, state: Mapping[str, Tensor], due: bool) -> None:
    """In a graph, assert that the state's window position agrees with the host's.

    A graph holds or closes by the host's count, which `tree_map` takes from its first state.
    """
    if plan.every not in (None, 1):
        require(
            (state[NUMBERS][..., plan.entries[POSITION].offset] + 1 == plan.every) == due,
            "this state was mixed from states at different places in their windows, which a graph "
            "cannot follow; mix them outside the compiled function, or skip with check_finite",
        )
