"""`normalize`."""

from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.normalizing import normalize_by_update_norm


@factory
def normalize() -> GradientTransformation:
    """Divide by the norm of the whole gradient. A zero gradient stays zero.

    >>> tx, w = gx.contrib.normalize(), torch.ones(2)
    >>> tx.update(torch.tensor([3.0, -4.0]), tx.init(w), w)[0]
    tensor([ 0.6000, -0.8000])
    """
    return normalize_by_update_norm(eps=0.0)
