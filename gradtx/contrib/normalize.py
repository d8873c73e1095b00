"""`normalize`."""

from gradtx.transformation.chain import GradientTransformation, factory
from gradtx.transforms.normalizing import normalize_by_update_norm


@factory
def normalize() -> GradientTransformation:
    """Divide by the norm of the whole gradient. A zero gradient stays zero."""
    return normalize_by_update_norm(eps=0.0)
