"""Letting one tree follow another, as a target network follows the one that is trained."""

import torch
from torch import Tensor

from gradtx.core.hyperparams import check_count
from gradtx.layout.paths import Tree, flatten
from gradtx.tree.arithmetic import add_scale, scale, where
from gradtx_kernels.internals import eager

# With a smaller share, in units of the last place, a target stops over 6% short of its aim.
_FEWEST_PLACES = 8


def incremental_update(new_tensors: Tree, old_tensors: Tree, step_size: float | Tensor) -> Tree:
    """`step_size * new + (1 - step_size) * old`, leaf by leaf: Polyak averaging.

    Args:
        step_size: The share of the new values. A small one needs old values in float32.

    >>> gx.incremental_update({"w": torch.ones(1)}, {"w": torch.zeros(1)}, 0.25)
    {'w': tensor([0.2500])}
    """
    dtypes = {getattr(old, "dtype", None) for old in flatten(old_tensors)[0]}
    for dtype in (x for x in (torch.bfloat16, torch.float16) if x in dtypes):
        unknown = isinstance(step_size, Tensor) and (torch.compiler.is_compiling() or not eager())
        if unknown or 0 < step_size < _FEWEST_PLACES * torch.finfo(dtype).eps:
            raise ValueError(
                f"{'a traced step_size may' if unknown else f'a step_size of {step_size} would'} "
                f"be rounded away in {dtype}, and the target would not move; keep it in float32, "
                "as gx.tree.cast(target, torch.float32) does"
            )
    return add_scale(scale(1 - step_size, old_tensors), step_size, new_tensors)


def periodic_update(
    new_tensors: Tree, old_tensors: Tree, steps: int | Tensor, update_period: int | Tensor
) -> Tree:
    """A copy of `new_tensors` if `steps` is a multiple of `update_period`, or else of the old.

    It is a copy so that a later step with `donate=True` does not move the target too.

    Args:
        steps: The current step.
        update_period: The steps from one copy to the next.

    >>> x = {"w": torch.tensor([3.0, -4.0])}
    >>> gx.periodic_update(x, gx.tree.zeros_like(x), 4, 2)
    {'w': tensor([ 3., -4.])}
    """
    if not isinstance(update_period, Tensor):
        check_count("periodic_update: update_period", update_period)
    return where(torch.as_tensor(steps % update_period == 0), new_tensors, old_tensors)
