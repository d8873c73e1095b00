"""`check_finite`."""

from gradtx.core.lane import both
from gradtx.core.measure import measure
from gradtx.core.run import Turn
from gradtx.core.stage import Stage, Trait
from gradtx.core.transformation import GradientTransformation, of_stages


class CheckFinite(Stage):
    def apply(self, turn: Turn) -> None:
        run = turn.run
        found = measure(run, turn.lanes, run.ord, reported=True)
        run.verdict = run.verdict.then(found) if run.verdict else found
        run.ok = both(run.ok, found.finite)
        run.checks_left -= 1


def check_finite() -> GradientTransformation:
    """Skip the step if any element on any rank is NaN or inf.

    A skipped step gives zero updates, and leaves the state of later stages as it was, to the
    bit. It never gives up and applies a bad step.

    >>> tx = gx.chain(gx.check_finite(), gx.sgd(0.1))
    >>> updates, state = tx.update({"w": torch.tensor([torch.nan])}, tx.init({"w": torch.ones(1)}))
    >>> updates, gx.report(state).reason
    ({'w': tensor([0.])}, 'nonfinite')
    """
    return of_stages(CheckFinite("check_finite", traits=Trait.CHECK))
