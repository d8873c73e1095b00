"""Lets a `State` be an operand of `torch.cond`. It is imported when Dynamo first meets one.

`torch.cond` takes any pytree, but Dynamo's check knows only tuples, lists and dicts.
"""

from typing import Any

from torch._dynamo.variables import higher_order_ops

from gradtx.core.state import State

_find_mismatched: Any = getattr(higher_order_ops, "find_mismatched_vars", None)


def _find_others(*args: Any, **keywords: Any) -> set[Any]:
    found = _find_mismatched(*args, **keywords)
    return {x for x in found if getattr(x, "value_type", None) is not State}


if _find_mismatched:
    higher_order_ops.find_mismatched_vars = _find_others
