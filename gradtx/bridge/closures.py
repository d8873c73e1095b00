"""torch's closure as the functions that a line search and SAM evaluate the loss with."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor


class Closure:
    """Evaluates torch's closure at any point in parameter space.

    The closure reads the model's own parameters, so the point is copied into them for the call.
    """

    def __init__(self, closure: Callable[[], Tensor], params: Mapping[str, Tensor]) -> None:
        self._closure, self._params = closure, params

    def keywords(self) -> dict[str, Any]:
        grads = {name: p.grad for name, p in self._params.items()}
        return {"grad": grads, "value_fn": self.value, "grad_fn": self.grads}

    def value(self, point: Mapping[str, Tensor]) -> Tensor:
        """The loss, as a function of `point` whose derivative is the closure's gradient."""
        loss, grads = self._at(point)
        pairs = ((point[name], grad) for name, grad in grads.items() if grad is not None)
        return loss + sum(((x - x.detach()) * g.to_dense().conj()).sum().real for x, g in pairs)

    def grads(self, point: Mapping[str, Tensor], _: int) -> dict[str, Tensor | None]:
        return self._at(point)[1]

    def _at(self, point: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor | None]]:
        params = self._params
        kept = {name: (p.detach().clone(), p.grad) for name, p in params.items()}
        try:
            for name, p in params.items():
                p.detach().copy_(point[name].detach())
                p.grad = None
            with torch.enable_grad():
                loss = self._closure()
            return loss.detach(), {name: p.grad for name, p in params.items()}
        finally:
            for name, p in params.items():
                p.detach().copy_(kept[name][0])
                p.grad = kept[name][1]


def is_closure(function: Any) -> bool:
    return isinstance(getattr(function, "__self__", None), Closure)
