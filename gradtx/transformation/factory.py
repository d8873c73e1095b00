"""The decorator of every public function that makes a transform."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import torch

from gradtx.transformation.protocol import GradientTransformation

P = ParamSpec("P")
# torch.optim's keywords, each with optax's names for it.
_TORCHS_KEYWORDS = {
    "lr": ("learning_rate",),
    "betas": ("b1", "b2"),
    "alpha": ("decay",),
    "etas": ("eta_minus", "eta_plus"),
    "step_sizes": ("min_step_size", "max_step_size"),
    **dict.fromkeys(("amsgrad", "dampening", "maximize", "foreach", "fused"), ()),
}


def factory(function: Callable[P, GradientTransformation]) -> Callable[P, GradientTransformation]:
    """Decorate a public function that makes a transform.

    Under Dynamo the call is recorded, not traced. Otherwise torch.optim's keywords get an error
    that gives optax's names.
    """

    @wraps(function)
    def make(*args: P.args, **keywords: P.kwargs) -> GradientTransformation:
        if torch.compiler.is_dynamo_compiling():
            return deferred(function, args, keywords)
        for name in keywords.keys() & _TORCHS_KEYWORDS.keys():
            _refuse_torchs(function, name)
        return function(*args, **keywords)

    return make


def _refuse_torchs(function: Callable[..., Any], keyword: str) -> None:
    taken = inspect.signature(function).parameters
    if keyword not in taken and all(x.kind is not x.VAR_KEYWORD for x in taken.values()):
        ours = [name for name in _TORCHS_KEYWORDS[keyword] if name in taken]
        cure = f"write {' and '.join(f'{name}=' for name in ours)}" if ours else None
        raise TypeError(
            f"{function.__name__} has optax's arguments, and no {keyword}=; "
            f"{cure or 'leave it out'}, or take torch's optimizer over with gx.from_torch"
        )


def deferred(*call: Any) -> GradientTransformation:
    """A transform that is built on first use, from a (function, args, keywords) `call`."""
    transformation = GradientTransformation.__new__(GradientTransformation)
    transformation._deferred = call
    return transformation
