"""`track_norms`."""

import torch
from torch import Tensor

from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.leafwise import leafwise


def _norms(update: Tensor, *, param: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    step, size = update.norm(), param.norm()
    return step, size, torch.where(step == 0, 0.0, step / size)


@factory
def track_norms() -> GradientTransformation:
    """Put each leaf's `update_norms` and `param_norms`, of the new weights, in the report.

    They are measured in the pass that writes the weights, wherever this stands in the chain. A
    skipped step's updates are 0. It has no checkpoint entries, so it can join a resumed run.

    >>> tx, w = gx.chain(gx.sgd(0.5), gx.track_norms()), {"w": torch.zeros(2)}
    >>> w, state = tx.step({"w": torch.tensor([3.0, 4.0])}, tx.init(w), w)
    >>> gx.report(state).update_norms
    {'w': 2.5}
    """
    return leafwise(
        _norms, name="track_norms", reports=["update_norm", "param_norm", "update_ratio"]
    )
