"""Running a function outside the compiled graph."""

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.disable(
    reason="a line search branches on the values of the loss, so it cannot be part of one graph; "
    "compile value_fn alone, or drop fullgraph=True"
)
def outside_graph(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)
