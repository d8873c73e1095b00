"""`skip_spikes`."""

from dataclasses import replace

import torch

from gradtx.core.hyperparams import BELOW_ONE, POSITIVE, Hyperparam, check_count
from gradtx.core.lane import both
from gradtx.core.measure import measure
from gradtx.core.run import Turn
from gradtx.core.setup import Setup
from gradtx.core.stage import Stage, Trait
from gradtx.core.transformation import GradientTransformation, of_stages


class SkipSpikes(Stage):
    def setup(self, setup: Setup) -> None:
        setup.number("typical")
        setup.scalar("seen", 0, torch.int64)
        setup.scalar("in_a_row", 0, torch.int64)

    def apply(self, turn: Turn) -> None:
        run, typical, seen = turn.run, turn.get("typical")[0], turn.get("seen")
        found = measure(run, turn.lanes, run.ord, reported=True)
        norm = found.norm.detach()
        counts = both(run.gate, (norm < torch.inf) & (norm > 0))
        assert counts is not None
        high = (seen >= self.settings["warmup"]) & (norm > turn.hyper["factor"].detach() * typical)
        spike = counts & high & (turn.get("in_a_row") < self.settings["patience"])
        # A plain mean at first. A high norm that outlasts our patience is the new normal.
        rate = torch.where(high, 1, (1 - turn.hyper["decay"].detach()).maximum(1 / (seen + 1)))
        accepted = counts & ~spike
        typical = torch.where(accepted, typical + rate * (norm - typical), typical)
        turn.set("typical", typical.reshape(1))
        turn.set("seen", seen + accepted)
        turn.set("in_a_row", torch.where(accepted, 0, turn.get("in_a_row") + spike))
        run.ok = both(run.ok, ~spike)
        run.spike = spike if run.spike is None else run.spike | spike
        if run.verdict is None:  # Rejecting NaN is check_finite's job.
            passed = torch.ones_like(spike)
            run.verdict = replace(found, finite=passed, judged=both(found.judged, found.finite))


def skip_spikes(
    factor: Hyperparam = 10.0, *, decay: Hyperparam = 0.95, warmup: int = 10, patience: int = 3
) -> GradientTransformation:
    """Skip a step whose finite norm is more than `factor` times the recent average.

    The average forgets at the rate `1 - decay`, and nothing is skipped until it holds `warmup`
    norms. After `patience` skips in a row the next high norm is applied and becomes the average,
    so a lasting change cannot lock training out. Put it before clipping, which hides spikes.

    >>> tx = gx.chain(gx.skip_spikes(warmup=2), gx.sgd(0.1))
    >>> state = tx.init(torch.zeros(1))
    >>> for size in (1.0, 1.0, 50.0):
    ...     _, state = tx.update(torch.tensor([size]), state)
    >>> gx.report(state).reason
    'spike'
    """
    stage = SkipSpikes(
        "skip_spikes",
        {"factor": (factor, POSITIVE), "decay": (decay, BELOW_ONE)},
        traits=Trait.SPIKE,
        warmup=check_count("skip_spikes: warmup", warmup),
        patience=check_count("skip_spikes: patience", patience),
    )
    return of_stages(stage)
