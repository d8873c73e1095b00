"""Zero updates for some leaves."""

from gradtx.layout.selectors import Selector
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation
from gradtx.transforms.masking import masked, partition
from gradtx.transforms.scaling import set_to_zero


@factory
def freeze(mask: Selector) -> GradientTransformation:
    """Give zero updates to the selected leaves.

    Other stages still keep state for them, and count them in norms; `init(frozen=mask)` does not.

    Args:
        mask: Selects the leaves to freeze.

    >>> tx, g = gx.freeze("b"), {"a": torch.ones(1), "b": torch.ones(1)}
    >>> tx.update(g, tx.init(g))[0]
    {'a': tensor([1.]), 'b': tensor([0.])}
    """
    return masked(set_to_zero(), mask)


@factory
def selective_transform(
    optimizer: GradientTransformation, *, freeze_mask: Selector
) -> GradientTransformation:
    """Give zero updates to the selected leaves, and `optimizer` to the others.

    Args:
        optimizer: For all other leaves.
        freeze_mask: Selects the leaves to freeze.

    >>> tx = gx.selective_transform(gx.sgd(1.0), freeze_mask="b")
    >>> tree = {"a": torch.ones(1), "b": torch.ones(1)}
    >>> tx.update(tree, tx.init(tree))[0]
    {'a': tensor([-1.]), 'b': tensor([0.])}
    """
    globs = [freeze_mask] if isinstance(freeze_mask, str) else freeze_mask
    if isinstance(globs, list | tuple | set) and all(isinstance(glob, str) for glob in globs):
        freeze_mask = dict.fromkeys(globs, True) | {"": False}
    return partition({False: optimizer, True: set_to_zero()}, freeze_mask)
