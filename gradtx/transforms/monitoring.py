"""Keeping measurements of the updates in the state, where `tree.get` finds them by name."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from gradtx.core.hyperparams import BELOW_ONE, FRACTION, check_number
from gradtx.layout.paths import Tree
from gradtx.layout.walk import by_path, mapped
from gradtx.transformation.custom import Custom
from gradtx.transformation.factory import factory
from gradtx.transformation.protocol import GradientTransformation, of_stages
from gradtx.transformation.signatures import init_empty_state
from gradtx.transforms.storage import require_float32

Measure = Callable[[Tree], Tree]
# Pairs of init and update functions.
Measures = Mapping[str, tuple[Callable[..., Any], Callable[..., Any]]]


class MonitorState(NamedTuple):
    measurements: dict[str, Tree]
    measure_states: tuple[Tree, ...]


class Monitor(Custom):
    factory = "monitor"


class MeasureWithEma(Custom):
    factory = "measure_with_ema"


def _zeros(tree: Tree) -> Tree:
    return mapped(lambda _, x: x if x is None else torch.zeros_like(x), tree)


def _watch(
    measures: Measures, updates: Tree, state: MonitorState, params: Tree
) -> tuple[Tree, MonitorState]:
    pairs = zip(measures.values(), state.measure_states, strict=True)
    results = [update(updates, own, params) for (_, update), own in pairs]
    found = {name: result[0] for name, result in zip(measures, results, strict=True)}
    return updates, MonitorState(found, tuple(result[1] for result in results))


def _start(measures: Measures, params: Tree) -> MonitorState:
    """The first state. A trial run on the parameters gives the measurements their shapes."""
    state = MonitorState({}, tuple(init(params) for init, _ in measures.values()))
    return state._replace(
        measurements=_zeros(_watch(measures, params, state, params)[1].measurements)
    )


def _stateless(measure: Measure, updates: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
    return measure(updates), state


def _functions(measure: Measure | GradientTransformation) -> tuple[Any, Any]:
    if not isinstance(measure, GradientTransformation):
        return init_empty_state, partial(_stateless, measure)
    match measure._stages:
        case (Custom(masks=()) as stage,):  # Its result need not be like the parameters.
            return stage.init_fn, stage.update_fn
    return measure.init, measure.update


@factory
def monitor(measures: Mapping[str, Measure | GradientTransformation]) -> GradientTransformation:
    """Pass the updates on, and keep what each function or transform makes of them.

    Each gives a tree of tensors, which is zero until the first step. It costs a pass of its own.

    Args:
        measures: From names to functions of the updates, or to transforms.

    >>> tx = gx.chain(gx.sgd(0.1), gx.monitor({"size": gx.tree.norm}))
    >>> _, state = tx.update(torch.tensor([3.0, 4.0]), tx.init(torch.zeros(2)))
    >>> gx.tree.get(state, "size")
    tensor(0.5000)
    """
    pairs = {name: _functions(measure) for name, measure in measures.items()}
    return of_stages(Monitor(partial(_start, pairs), partial(_watch, pairs), frozenset()))


@factory
def snapshot(measure_name: str, measure: Measure) -> GradientTransformation:
    """`monitor` with one measure.

    Args:
        measure_name: The name under which it is kept.

    >>> tx = gx.snapshot("size", gx.tree.norm)
    >>> _, state = tx.update(torch.tensor([3.0, 4.0]), tx.init(torch.zeros(2)))
    >>> gx.tree.get(state, "size")
    tensor(5.)
    """
    return monitor({measure_name: measure})


def _start_average(measure: Measure, params: Tree) -> dict[str, Any]:
    return {"count": torch.zeros((), dtype=torch.float64), "ema": _zeros(measure(params))}


def _averaged(
    measure: Measure, decay: float, debias: bool, updates: Tree, state: Any, params: Tree
) -> tuple[Tree, dict[str, Any]]:
    new, count = by_path(measure(updates)), state["count"] + 1
    ema = mapped(
        lambda path, x: x if x is None else decay * x + (1 - decay) * new[path], state["ema"]
    )
    total = 1 - decay**count if debias else 1
    return mapped(lambda _, x: x if x is None else x / total, ema), {"count": count, "ema": ema}


@factory
def measure_with_ema(
    measure: Measure, decay: float, debias: bool = True, accumulator_dtype: Any = None
) -> GradientTransformation:
    """For `monitor`: a moving average of what `measure` makes of the updates.

    >>> tx = gx.monitor({"size": gx.measure_with_ema(gx.tree.norm, 0.9)})
    >>> _, state = tx.update(torch.tensor([3.0, 4.0]), tx.init(torch.zeros(2)))
    >>> gx.tree.get(state, "size")
    tensor(5.0000, dtype=torch.float64)
    """
    require_float32("accumulator_dtype", accumulator_dtype)
    decay = check_number("measure_with_ema: decay", decay, BELOW_ONE if debias else FRACTION)
    functions = partial(_start_average, measure), partial(_averaged, measure, decay, debias)
    return of_stages(MeasureWithEma(*functions, frozenset()))
