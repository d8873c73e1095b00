"""`ema_params`."""

from gradtx.checkpoint.pieces import local_leaves
from gradtx.core.state import State, check_tensors, state_of
from gradtx.layout.paths import Tree
from gradtx.layout.walk import filled
from gradtx.transforms.weights import TrackEma


def ema_params(state: State, which: int | None = None) -> Tree:
    """A copy of the average that `track_ema` keeps, as a tree like the parameters.

    Leaves that it does not track, such as frozen ones, are `None`. Under ZeRO it is collective.
    It also takes a `gx.Optimizer`.

    Args:
        which: The place of one among the chain's `track_ema` stages, from 0, if it has several.

    >>> tx, w = gx.chain(gx.sgd(1.0), gx.track_ema(0.5), gx.track_ema(0.75)), torch.zeros(1)
    >>> w, state = tx.step(torch.ones(1), tx.init(w), w)
    >>> gx.ema_params(state, 0), gx.ema_params(state, 1)
    (tensor([-0.5000]), tensor([-0.2500]))
    """
    state = state_of(state)
    plan = state._plan
    check_tensors(plan, state._tensors)
    names = [n for n, s in zip(plan.names, state._stages, strict=True) if isinstance(s, TrackEma)]
    if not names:
        raise ValueError("the chain keeps no average; add gx.track_ema(decay) to it")
    if which is not None:
        if type(which) is not int or not -len(names) <= which < len(names):
            raise ValueError(f"which must be a place among {names}, from 0, not {which!r}")
        names = [names[which]]
    values = {}
    for chunks in plan.chunks:
        if chunks.name.partition("/")[0] in names:
            for leaf, piece in local_leaves(plan, chunks, state._tensors):
                if leaf.names[0] in values:
                    raise ValueError(
                        f"two track_ema stages follow {leaf.path!r}; choose one with which=0 or 1"
                    )
                values.update(dict.fromkeys(leaf.names, leaf.wrap(piece.clone())))
    return filled(plan.layout.skeleton, values)
