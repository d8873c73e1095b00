"""`check_finite`."""

from dataclasses import dataclass

from gradtx.core.context import Context
from gradtx.core.grads import Grads
from gradtx.core.stage import Role, Stage, Values
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages


@dataclass(frozen=True, eq=False, repr=False)
class CheckFinite(Stage):
    factory, role, measures = "check_finite", Role.CHECK, True

    def update(self, g: Grads, state: Values, ctx: Context) -> tuple[Grads, Values]:
        return g.skip_unless(g.all_finite(), "nonfinite"), state


@factory
def check_finite() -> GradientTransformation:
    """Skip the step if any element on any rank is NaN or inf.

    A skipped step gives zero updates, and leaves the state of later stages as it was, to the
    bit. It never gives up and applies a bad step.

    >>> tx = gx.chain(gx.check_finite(), gx.sgd(0.1))
    >>> updates, state = tx.update({"w": torch.tensor([torch.nan])}, tx.init({"w": torch.ones(1)}))
    >>> updates, gx.report(state).reason
    ({'w': tensor([0.])}, 'nonfinite')
    """
    return of_stages(CheckFinite())
