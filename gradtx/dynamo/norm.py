"""`global_norm` inside a compiled function."""

from typing import Any

import torch
from torch import Tensor

from gradtx.transformation.norm import norm_of


@torch.compiler.allow_in_graph
def norm_in_graph(leaves: list[Any], ord: float) -> Tensor:
    return norm_of(leaves, ord)
