"""`ema_params`."""

from gradtx.checkpoint.pieces import local_leaves
from gradtx.core.state import State, check_tensors, state_of
from gradtx.layout.paths import Tree
from gradtx.layout.walk import filled
from gradtx.transforms.weights import TrackEma


def ema_params(state: State) -> Tree:
    """A copy of the average that `track_ema` keeps, as a tree like the parameters.

    Leaves that it does not track, such as frozen ones, are `None`. Under ZeRO it is collective.
    It also takes a `gx.Optimizer`.
    """
    state = state_of(state)
    plan = state._plan
    check_tensors(plan, state._tensors)
    names = [n for n, s in zip(plan.names, state._stages, strict=True) if isinstance(s, TrackEma)]
    if not names:
        raise ValueError("the chain keeps no average; add gx.track_ema(decay) to it")
    values = {}
    for chunks in plan.chunks:
        if chunks.name.partition("/")[0] in names:
            for leaf, piece in local_leaves(plan, chunks, state._tensors):
                if leaf.names[0] in values:
                    raise ValueError(
                        f"two track_ema stages follow {leaf.path!r}; read them with state_dict"
                    )
                values.update(dict.fromkeys(leaf.names, leaf.wrap(piece.clone())))
    return filled(plan.layout.skeleton, values)
