"""`masked` and `partition`."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from gradtx.layout.paths import Tree
from gradtx.layout.selectors import Labelled, Selector, as_it_is_now
from gradtx.transformation.chain import chain
from gradtx.transformation.custom import Custom
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages, stages_of


@factory
def masked(
    inner: GradientTransformation, mask: Selector, *, mask_compatible_extra_args: bool = False
) -> GradientTransformation:
    """Apply `inner` to the selected leaves, and pass the others on unchanged.

    `mask` is a glob over paths, a list of globs, a tree of bools, or a function from the
    parameters to one. It is resolved once, at `init`. Tied names must be selected alike. For
    an optimizer use `partition`, or a step would add the other leaves' gradients as they are. With
    `mask_compatible_extra_args`, your own transforms also get those keywords masked that are trees
    like the parameters.

    Args:
        mask: Selects the leaves that `inner` gets.

    >>> tx = gx.masked(gx.scale(10.0), "*.weight")
    >>> tree = {"fc.weight": torch.ones(1), "fc.bias": torch.ones(1)}
    >>> tx.update(tree, tx.init(tree))[0]
    {'fc.weight': tensor([10.]), 'fc.bias': tensor([1.])}
    """
    mask = as_it_is_now(mask)
    stages = [replace(stage, masks=(mask, *stage.masks)) for stage in stages_of(inner, "masked")]
    if mask_compatible_extra_args:
        stages = [replace(s, masks_keywords=True) if isinstance(s, Custom) else s for s in stages]
    return of_stages(*stages)


@factory
def partition(
    transforms: Mapping[Hashable, GradientTransformation],
    param_labels: Tree | Callable[[Tree], Tree],
    *,
    mask_compatible_extra_args: bool = False,
) -> GradientTransformation:
    """Give each leaf the transform that its label names.

    `param_labels` is a tree of labels, in which one may stand for a subtree; a dict from globs to
    labels, of which the first match counts; or a function from the parameters to either.

    Args:
        transforms: From labels to transforms.
        param_labels: Gives each leaf a label.

    >>> tx = gx.partition({"fast": gx.sgd(1.0), "slow": gx.sgd(0.1)}, {"a": "fast", "b": "slow"})
    >>> tree = {"a": torch.ones(1), "b": torch.ones(1)}
    >>> tx.update(tree, tx.init(tree))[0]
    {'a': tensor([-1.]), 'b': tensor([-0.1000])}
    """
    labels = as_it_is_now(param_labels)
    parts = (
        masked(
            of_stages(*stages_of(transform, "partition")),
            Labelled(labels, label, tuple(transforms)),
            mask_compatible_extra_args=mask_compatible_extra_args,
        )
        for label, transform in transforms.items()
    )
    return chain(*parts)


multi_transform = partition
