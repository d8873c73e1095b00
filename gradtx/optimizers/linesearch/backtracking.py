"""The backtracking line search."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradtx.core.hyperparams import BOUND, FRACTION, NON_NEGATIVE, check_count, check_number
from gradtx.optimizers.linesearch.line import Line, Point, excess
from gradtx.optimizers.linesearch.search import LineSearch
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages


class BacktrackingLinesearchInfo(NamedTuple):
    num_linesearch_steps: Any = 0
    decrease_error: Any = math.inf


@dataclass(frozen=True, eq=False, repr=False)
class Backtracking(LineSearch):
    factory, first_info = "scale_by_backtracking_linesearch", BacktrackingLinesearchInfo()

    max_backtracking_steps: int
    slope_rtol: float
    decrease_factor: float
    increase_factor: float
    max_learning_rate: float
    atol: float
    rtol: float
    store_grad: bool
    verbose: bool

    @property
    def stores_grad(self) -> bool:
        return self.store_grad

    def search(self, line: Line, start: Point, previous: float) -> tuple[Point, Any]:
        # A step of 0 could never grow again, so the search after one starts afresh.
        step = min(self.increase_factor * (previous or 1.0), self.max_learning_rate)
        for tries in range(1, self.max_backtracking_steps + 2):
            step *= self.decrease_factor if tries > 1 else 1
            value, gradients = line.value(step, self.store_grad)
            asked = step * self.slope_rtol * start.slope
            if (error := excess(value - (1 + self.rtol) * start.value - asked)) <= self.atol:
                break
        info = BacktrackingLinesearchInfo(tries, error)
        if self.verbose and error > self.atol:
            print(f"{self.factory} failed at step {step}, from a slope of {start.slope}: {info}")
        if math.isinf(error):
            return start, info
        return Point(step, value, grads=gradients() if self.store_grad else ()), info


@factory
def scale_by_backtracking_linesearch(
    max_backtracking_steps: int,
    slope_rtol: float = 1e-4,
    decrease_factor: float = 0.8,
    increase_factor: float = 1.5,
    max_learning_rate: float = 1.0,
    atol: float = 0.0,
    rtol: float = 0.0,
    store_grad: bool = False,
    verbose: bool = False,
) -> GradientTransformation:
    """Shorten the update `u` until `f(w + t u) <= (1 + rtol) f(w) + slope_rtol t <u, grad> + atol`.

    `t` starts at `increase_factor` times the last one, and shrinks by `decrease_factor`. It is 0
    if the loss is not finite at the last try. Each call needs `value=`, `grad=` and `value_fn=`,
    as in `lbfgs`, and passes its other keywords to `value_fn`. `store_grad` keeps the new gradient
    for `value_and_grad_from_state`, and `verbose` prints failures.

    Args:
        max_backtracking_steps: The most trials.
        decrease_factor: By which a failed step shrinks.
        atol: Slack in the loss.
        rtol: Slack, as a share of the loss.
        store_grad: Keep the gradient at the last point, for `value_and_grad_from_state`.

    >>> def loss(w):
    ...     return w.square().sum()
    >>> w = torch.ones(2)
    >>> tx = gx.chain(gx.sgd(1.0), gx.scale_by_backtracking_linesearch(15))
    >>> w, _, _ = tx.grad_step(loss, tx.init(w), w)
    >>> loss(w) < 2
    tensor(True)
    """
    name = Backtracking.factory
    stage = Backtracking(
        check_count(f"{name}: max_backtracking_steps", max_backtracking_steps, 0),
        check_number(f"{name}: slope_rtol", slope_rtol, NON_NEGATIVE),
        check_number(f"{name}: decrease_factor", decrease_factor, FRACTION),
        check_number(f"{name}: increase_factor", increase_factor, BOUND),
        check_number(f"{name}: max_learning_rate", max_learning_rate, BOUND),
        check_number(f"{name}: atol", atol, BOUND),
        check_number(f"{name}: rtol", rtol, NON_NEGATIVE),
        bool(store_grad),
        bool(verbose),
    )
    return of_stages(stage)
