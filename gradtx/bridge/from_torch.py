"""`from_torch`: taking over one of torch's optimizers."""

from typing import Any

import torch

from gradtx.bridge import state_dicts
from gradtx.bridge.optimizer import Optimizer
from gradtx.bridge.parameters import Parameters
from gradtx.bridge.torch_optim.takeover import Takeover, give_back
from gradtx.internals import hand_over_hooks
from gradtx.transformation.protocol import GradientTransformation, stages_of


def from_torch(
    optimizer: torch.optim.Optimizer,
    *,
    before: GradientTransformation | None = None,
    after: GradientTransformation | None = None,
    own_loop: bool = False,
) -> Optimizer:
    """A fused `gx.Optimizer` with the groups, the state and the numbers of one of `torch.optim`'s.

    The two share their `param_groups`, so a scheduler that was made on the old one goes on working.
    The old one refuses to step or to load from then on.

    Args:
        optimizer: Of any class in `torch.optim` but LBFGS and SparseAdam, fresh or in mid-run.
        before: Runs on the gradients first, as checks and clips do.
        after: Runs on the optimizer's updates, as `track_ema` does.
        own_loop: As for `gx.Optimizer`.

    >>> model = torch.nn.Linear(2, 1)
    >>> guards = gx.chain(gx.check_finite(), gx.clip_by_global_norm(1.0))
    >>> optimizer = gx.from_torch(torch.optim.AdamW(model.parameters(), 3e-4), before=guards)
    >>> model(torch.ones(2)).sum().backward()
    >>> optimizer.step()
    >>> gx.report(optimizer).applied
    True
    """
    return take_over(optimizer, before, after, own_loop, None)


def take_over(
    old: Any,
    before: GradientTransformation | None,
    after: GradientTransformation | None,
    own_loop: bool,
    model: torch.nn.Module | None,
) -> Optimizer:
    """`from_torch`, with an optional `model` that gives the parameters their names."""
    first, last = (() if tx is None else stages_of(tx, "from_torch") for tx in (before, after))
    source, saved = Takeover.of(old, first, last), old.state_dict()
    new = Optimizer.__new__(Optimizer)
    # Work on copies of the groups, so that an error leaves the old optimizer unchanged.
    groups = [dict(group, params=list(group["params"])) for group in old.param_groups]
    new._start(source, Parameters(model, owned=False), groups, own_loop, {}, dict(old.defaults))
    for group in saved["param_groups"]:
        group.pop("param_names", None)  # Match by position, as these are the same parameters.
    state_dicts.load(new._follow(), saved, strict=True, resumes=False)
    new.param_groups = old.param_groups
    give_back(old)
    hand_over_hooks(old, new)
    source.old.guard(old)
    return new
