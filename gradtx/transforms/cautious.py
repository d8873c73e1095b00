"""`cautious`."""

import torch
from torch import Tensor

from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.declaring import declare
from gradtx.transforms.leafwise import leafwise


def _cautious(update: Tensor, *, grad: Tensor) -> Tensor:
    # With the update's sign alone, as `update * grad` could underflow to 0.
    along = (update.sgn() * grad.conj()).real if update.dtype.is_complex else update.sign() * grad
    kept = (along > 0).to(along.dtype)
    return update * kept * (update.numel() / torch.clamp(kept.sum(), min=1))


@factory
def cautious() -> GradientTransformation:
    """Zero an update where it disagrees with the gradient, and divide by the share that is kept.

    `u = u * m / mean(m)` for each leaf, where `m = (real(u * conj(grad)) > 0)`. It stands after the
    optimizer's moments and before the learning rate, which turns the sign.

    >>> tx = gx.chain(gx.trace(0.9), gx.cautious(), gx.scale_by_learning_rate(1.0))
    >>> _, state = tx.update(torch.tensor([10.0, 10.0]), tx.init(torch.zeros(2)))
    >>> tx.update(torch.tensor([1.0, -1.0]), state)[0].abs()
    tensor([20.,  0.])
    """
    return declare(leafwise(_cautious, name="cautious"), before_rate=True)
