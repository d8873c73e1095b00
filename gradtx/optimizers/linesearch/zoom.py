"""The zoom line search: algorithms 3.5 and 3.6 of Nocedal and Wright, Numerical Optimization."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from gradtx.core.hyperparams import BOUND, NON_NEGATIVE, POSITIVE, check_count, check_number
from gradtx.optimizers.linesearch.line import Line, Point, excess
from gradtx.optimizers.linesearch.search import LineSearch
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages


class ZoomLinesearchInfo(NamedTuple):
    num_linesearch_steps: Any = 0
    decrease_error: Any = math.inf
    curvature_error: Any = math.inf


@dataclass(frozen=True, eq=False, repr=False)
class Zoom(LineSearch):
    factory, first_info = "scale_by_zoom_linesearch", ZoomLinesearchInfo()

    max_linesearch_steps: int
    max_learning_rate: float
    tol: float
    increase_factor: float
    slope_rtol: float
    curv_rtol: float
    approx_dec_rtol: float | None
    stepsize_precision: float
    initial_guess_strategy: str
    verbose: bool

    def search(self, line: Line, start: Point, previous: float) -> tuple[Point, Any]:
        # A step of 0 could never grow again, so the search after one starts afresh.
        guess = previous if previous and self.initial_guess_strategy == "keep" else 1.0
        low = safe = spare = start  # `safe` is the best point that decreases the loss enough.
        high: Point | None = None  # Once there is one, a good step lies between it and `low`.
        for tries in range(1, self.max_linesearch_steps + 1):
            narrow = high is not None and abs(high.step - low.step) <= self.stepsize_precision
            if high is None:
                longer = guess if tries == 1 else self.increase_factor * low.step
                point = line.at(min(longer, self.max_learning_rate))
            else:
                point = line.at(_between(low, high, spare))
            info = ZoomLinesearchInfo(tries, *self._errors(start, point))
            if max(info[1:]) <= self.tol:
                return point, info
            if info.decrease_error <= self.tol and (high is None or point.value < safe.value):
                safe = point
            worse = info.decrease_error > 0 or (point.value >= low.value and tries > 1)
            if high is None:
                if worse or point.slope >= 0:
                    low, high = (low, point) if worse else (point, low)
                elif point.step >= self.max_learning_rate:
                    return point, info
                spare = low = point if high is None else low
            elif worse:
                high, spare = point, high
            elif point.slope * (high.step - low.step) >= 0:
                low, high, spare = point, low, high
            else:
                low, spare = point, low
            if narrow and safe.step > 0:
                break
        if self.verbose:
            print(
                f"{self.factory} failed at step {point.step}, from a slope of {start.slope}: {info}"
            )
        return safe if safe.step > 0 or math.isinf(info.decrease_error) else point, info

    def _errors(self, start: Point, point: Point) -> tuple[float, float]:
        """By how much the point misses each of the strong Wolfe conditions."""
        change = point.value - start.value
        decrease = change - self.slope_rtol * point.step * start.slope
        if self.approx_dec_rtol is not None:
            # Near a minimum rounding hides the decrease, so Hager and Zhang judge by the slope.
            by_slope = point.slope - (2 * self.slope_rtol - 1) * start.slope
            by_value = change - self.approx_dec_rtol * abs(start.value)
            decrease = float(np.minimum(decrease, np.maximum(by_slope, by_value)))
        return excess(decrease), excess(abs(point.slope) - self.curv_rtol * abs(start.slope))


def _between(low: Point, high: Point, third: Point) -> float:
    """The minimum of a cubic through the points, or of a parabola, unless it is near an end."""
    with np.errstate(all="ignore"):
        b, c = (np.float64(point.step - low.step) for point in (high, third))
        # The fits are low.value + low.slope * t + t**2 * (bend + twist * t).
        at_b = (high.value - low.value - low.slope * b) / b**2
        at_c = (third.value - low.value - low.slope * c) / c**2
        twist = (at_b - at_c) / (b - c)
        bend = at_b - twist * b
        cubic = (np.sqrt(bend**2 - 3 * twist * low.slope) - bend) / (3 * twist)
        for t, margin in (cubic, 0.2), (-low.slope / (2 * at_b), 0.1):
            if margin < t / b < 1 - margin:
                return float(low.step + t)
    return (low.step + high.step) / 2


@factory
def scale_by_zoom_linesearch(
    max_linesearch_steps: int,
    max_learning_rate: float | None = None,
    tol: float = 0.0,
    increase_factor: float = 2.0,
    slope_rtol: float = 1e-4,
    curv_rtol: float = 0.9,
    approx_dec_rtol: float | None = 1e-6,
    stepsize_precision: float = 1e-5,
    initial_guess_strategy: Literal["keep", "one"] = "keep",
    verbose: bool = False,
) -> GradientTransformation:
    """Scale the update `u` by a `t` that meets the strong Wolfe conditions, to within `tol`.

    With `f(t)` the loss at `w + t u`, they are `f(t) <= f(0) + slope_rtol t f'(0)` and
    `|f'(t)| <= curv_rtol |f'(0)|`. Where the loss moves by less than `approx_dec_rtol` of itself,
    the slope may vouch for the first. `t` starts at the last one (`"keep"`) or at 1 (`"one"`),
    grows by `increase_factor` until it has passed a good step, and then closes in on that. If the
    tries run out, or the interval is down to `stepsize_precision`, it takes the best that met the
    first condition, and `verbose` prints so.

    Each call needs `value=`, `grad=` and `value_fn=`, as in `lbfgs`, and passes its other keywords
    to `value_fn`.

    Args:
        max_linesearch_steps: The most trials.
        tol: Slack in both conditions.
        curv_rtol: The share of the first slope that may remain.
        approx_dec_rtol: Where the loss is within this share of its first value, slopes decide.
            `None` turns that off.
        stepsize_precision: It stops when the interval is this short.
        initial_guess_strategy: Start from the last step's length, or from 1.

    >>> def loss(w):
    ...     return w.square().sum()
    >>> w = torch.ones(2)
    >>> tx = gx.chain(gx.sgd(1.0), gx.scale_by_zoom_linesearch(15))
    >>> w, _, _ = tx.grad_step(loss, tx.init(w), w)
    >>> loss(w) < 2
    tensor(True)
    """
    name = Zoom.factory
    if initial_guess_strategy not in ("keep", "one"):
        raise ValueError(
            f'{name}: initial_guess_strategy must be "keep" or "one", not '
            f"{initial_guess_strategy!r}"
        )
    longest = math.inf if max_learning_rate is None else max_learning_rate
    if approx_dec_rtol is not None:
        approx_dec_rtol = check_number(f"{name}: approx_dec_rtol", approx_dec_rtol, NON_NEGATIVE)
    stage = Zoom(
        check_count(f"{name}: max_linesearch_steps", max_linesearch_steps),
        check_number(f"{name}: max_learning_rate", longest, BOUND),
        check_number(f"{name}: tol", tol, BOUND),
        check_number(f"{name}: increase_factor", increase_factor, POSITIVE),
        check_number(f"{name}: slope_rtol", slope_rtol, NON_NEGATIVE),
        check_number(f"{name}: curv_rtol", curv_rtol, BOUND),
        approx_dec_rtol,
        check_number(f"{name}: stepsize_precision", stepsize_precision, BOUND),
        initial_guess_strategy,
        bool(verbose),
    )
    return of_stages(stage)
