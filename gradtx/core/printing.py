"""A stage as the call that would make it. Ranks compare this text, so it must hold no address."""

from dataclasses import fields
from typing import Any

from torch import Tensor

from gradtx.core.hyperparams import is_tree
from gradtx.layout.selectors import Selector


def call_of(stage: Any) -> str:
    call = f"{stage.factory}({', '.join(arguments(stage))})"
    for mask in reversed(selections(stage)):
        call = f"masked({call}, {mask})"
    return call


def arguments(stage: Any) -> list[str]:
    hidden = {field.name for field in fields(stage) if not field.repr}
    shown = {name: _hyperparam(value) for name, (value, _) in stage.hyperparams.items()}
    shown |= {name: "<function>" if callable(x) else repr(x) for name, x in stage.settings.items()}
    texts = [f"{name}={text}" for name, text in shown.items() if name not in hidden]
    return texts + list(map(repr, stage.storage))


def selections(stage: Any) -> list[str]:
    return list(map(_mask, stage.masks))


def _hyperparam(value: Any) -> str:
    if isinstance(value, Tensor):
        return "<tensor>"
    if is_tree(value):
        return "<by leaf>"
    return "<schedule>" if callable(value) else f"{value:.10g}"


def _mask(mask: Selector) -> str:
    if hasattr(mask, "label"):
        return f"<label {mask.label!r}>"
    globs = isinstance(mask, list | tuple) and len(mask) < 5 and all(type(m) is str for m in mask)
    return repr(mask) if globs or isinstance(mask, str) else "<mask>"
