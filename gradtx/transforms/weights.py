"""Wide copies of the parameters: master weights, and a moving average."""

from gradtx.checkpoint.pieces import local_leaves
from gradtx.core.hyperparams import FRACTION, Hyperparam
from gradtx.core.run import Turn
from gradtx.core.setup import Setup
from gradtx.core.stage import Stage, Trait
from gradtx.core.state import State, usable
from gradtx.core.transformation import GradientTransformation, of_stages
from gradtx.layout.paths import Tree
from gradtx.layout.walk import filled


class MasterWeights(Stage):
    def setup(self, setup: Setup) -> None:
        setup.copy_params("params", [i for i, g in setup.groups.items() if g.dtype != g.compute])

    def begin(self, turn: Turn) -> None:
        for lane in turn.lanes:
            if turn.has(lane, "params"):
                lane.master = turn.read(lane, "params")

    def land(self, turn: Turn) -> None:
        for lane in turn.lanes:
            if turn.has(lane, "params") and lane.master is not None:
                turn.write(lane, "params", lane.master, lane.updated)


def master_weights() -> GradientTransformation:
    """Keep float32 copies of half-precision parameters, so that small steps add up.

    Every stage sees the copies, wherever this one stands, and the parameters are the copies
    rounded. `step` notices a parameter that was set from outside; `update` does not.

    >>> tx = gx.chain(gx.sgd(1e-3), gx.master_weights())
    >>> w = torch.ones(1, dtype=torch.bfloat16)
    >>> state = tx.init(w)
    >>> for _ in range(250):
    ...     w, state = tx.step(torch.ones_like(w), state, w)
    >>> w
    tensor([0.7500], dtype=torch.bfloat16)
    """
    return of_stages(MasterWeights("master_weights", traits=Trait.PARAMS | Trait.PATIENT))


class TrackEma(Stage):
    def setup(self, setup: Setup) -> None:
        setup.copy_params("params", setup.groups)

    def land(self, turn: Turn) -> None:
        for lane in turn.lanes:
            assert lane.updated is not None
            new = (
                lane.updated if lane.master is not None else lane.updated.rounded(lane.group.dtype)
            )
            old = turn.read(lane, "params")
            turn.write(lane, "params", old, old + (new - old) * (1 - turn.hyper["decay"]))


def track_ema(decay: Hyperparam) -> GradientTransformation:
    """Keep a float32 moving average of the parameters, over applied steps only.

    It starts at the parameters given to `init`, and follows the result of the whole chain,
    wherever it stands: `ema = decay * ema + (1 - decay) * params`.

    >>> tx = gx.chain(gx.sgd(1.0), gx.track_ema(0.75))
    >>> params = {"w": torch.zeros(1)}
    >>> params, state = tx.step({"w": torch.ones(1)}, tx.init(params), params)
    >>> gx.ema_params(state)
    {'w': tensor([-0.2500])}
    """
    hyper = {"decay": (decay, FRACTION)}
    return of_stages(TrackEma("track_ema", hyper, traits=Trait.PARAMS | Trait.PATIENT))


def ema_params(state: State) -> Tree:
    """A copy of the average that `track_ema` keeps, as a tree like the parameters.

    Leaves that it does not track, such as frozen ones, are `None`. Under ZeRO it is collective.
    """
    plan = usable(state)._plan
    names = [n for n, s in zip(plan.names, state._stages, strict=True) if isinstance(s, TrackEma)]
    if not names:
        raise ValueError("the chain keeps no average; add gx.track_ema(decay) to it")
    values = {}
    for buffer in plan.buffers.values():
        if buffer.name.partition("/")[0] in names:
            for leaf, piece in local_leaves(plan, buffer, state._tensors):
                if leaf.names[0] in values:
                    raise ValueError(
                        f"two track_ema stages follow {leaf.path!r}; read them with state_dict"
                    )
                values.update(dict.fromkeys(leaf.names, leaf.wrap(piece.clone())))
    return filled(plan.layout.skeleton, values)
