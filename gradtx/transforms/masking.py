"""`masked` and `partition`."""

from collections.abc import Callable, Hashable, Mapping

from gradtx.layout.paths import Tree
from gradtx.layout.selectors import Labelled, Selector
from gradtx.transformation.chain import GradientTransformation, of_stages, stages_of


def masked(inner: GradientTransformation, mask: Selector) -> GradientTransformation:
    """Apply `inner` to the selected leaves, and pass the others on unchanged.

    `mask` is a glob over paths, a list of globs, a tree of bools, or a function from the
    parameters to one. It is resolved once, at `init`. Tied names must be selected alike.

    >>> tx = gx.masked(gx.scale(10.0), "*.weight")
    >>> tree = {"fc.weight": torch.ones(1), "fc.bias": torch.ones(1)}
    >>> tx.update(tree, tx.init(tree))[0]
    {'fc.weight': tensor([10.]), 'fc.bias': tensor([1.])}
    """
    return of_stages(*(stage.within(mask) for stage in stages_of(inner, "masked")))


def partition(
    transforms: Mapping[Hashable, GradientTransformation],
    param_labels: Tree | Callable[[Tree], Tree],
) -> GradientTransformation:
    """Give each leaf the transform that its label names.

    `param_labels` is a tree of labels, in which one may stand for a subtree; a dict from globs to
    labels, of which the first match counts; or a function from the parameters to either.

    >>> tx = gx.partition({"fast": gx.sgd(1.0), "slow": gx.sgd(0.1)}, {"a": "fast", "b": "slow"})
    >>> tree = {"a": torch.ones(1), "b": torch.ones(1)}
    >>> tx.update(tree, tx.init(tree))[0]
    {'a': tensor([-1.]), 'b': tensor([-0.1000])}
    """
    return of_stages(
        *(
            stage.within(Labelled(param_labels, label, tuple(transforms)))
            for label, transform in transforms.items()
            for stage in stages_of(transform, "partition")
        )
    )


multi_transform = partition
