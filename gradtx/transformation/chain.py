"""`chain` and `named_chain`."""

from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages, stages_of


@factory
def chain(*args: GradientTransformation) -> GradientTransformation:
    """Apply transforms one after the other. Nested chains are flattened.

    Args:
        *args: The transforms, in the order in which they run.

    >>> gx.chain(gx.check_finite(), gx.chain(gx.clip_by_global_norm(1.0), gx.sgd(0.1)))
    chain(
        check_finite(),
        clip_by_global_norm(max_norm=1, ord=2.0),
        scale_by_learning_rate(learning_rate=0.1),
    )
    """
    return of_stages(*(stage for arg in args for stage in stages_of(arg, "chain")))


@factory
def named_chain(*args: tuple[str, GradientTransformation]) -> GradientTransformation:
    """`chain`, from pairs of a name and a transform. The stages keep their own names.

    Args:
        *args: Pairs of a name and a transform.

    >>> tx = gx.named_chain(("clip", gx.clip(1.0)), ("sgd", gx.sgd(0.1)))
    >>> tx.update(torch.tensor([3.0]), tx.init(torch.ones(1)))[0]
    tensor([-0.1000])
    """
    names = [name for name, _ in args]
    if len(set(names)) < len(names):
        raise ValueError(f"named_chain needs names that differ, not {names}")
    return chain(*(transform for _, transform in args))
