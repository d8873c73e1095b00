"""`History`: a record of many calls, and its picture."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradtx.core import outcomes
from gradtx.core.state import State, check_tensors, state_of
from gradtx.reporting.metrics import metrics
from gradtx.transformation.tuning import current


class History:
    """Records states as training goes, without waiting for the device, and plots them.

    Each record keeps a few numbers and one norm for each leaf.

    >>> tx, history = gx.chain(gx.clip_by_global_norm(1.0), gx.sgd(0.1)), gx.History()
    >>> state = tx.init(torch.zeros(2))
    >>> for size in (1.0, 2.0):
    ...     _, state = tx.update(size * torch.tensor([3.0, 4.0]), state)
    ...     history.append(state)
    >>> history["grad_norm"]
    array([ 5., 10.])
    """

    def __init__(self) -> None:
        self._rows: list[Tensor] = []
        self._keys: list[str] = []
        self._paths: tuple[str, ...] = ()

    def append(self, state: State) -> None:
        """Record a state, or a `gx.Optimizer`."""
        state = state_of(state)
        check_tensors(state._plan, state._tensors)
        paths, norms = state._plan.layout.paths, state._read(outcomes.LEAF_NORMS).detach()
        if self._rows and paths != self._paths:
            raise ValueError(
                "this state has other leaves than the ones before; start a new History"
            )
        values = metrics(state)
        pairs = zip(state._plan.names, state._stages, strict=True)
        limits = current(state, "max_norm")
        limit = next((limits[n] for n, stage in pairs if n in limits and not stage.masks), None)
        values["max_norm"] = norms.new_full((), math.nan) if limit is None else limit
        values["outcome"] = state._read(outcomes.OUTCOME).detach()
        scalars = torch.stack([value.to(norms.dtype) for value in values.values()])
        self._rows.append(torch.cat([scalars, norms]))
        self._keys, self._paths = list(values), paths

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, key: str) -> np.ndarray:
        """One of the keys of `metrics`, or `"max_norm"`, over all records."""
        if self._rows and key not in self._keys:
            raise KeyError(f"{key!r} is not recorded; use one of {self._keys}")
        return self._table()[:, self._keys.index(key)] if self._rows else np.zeros(0)

    def _table(self) -> np.ndarray:
        return torch.stack([row.cpu() for row in self._rows]).numpy()

    def plot(self) -> Any:
        """A matplotlib figure of the norm and its limit, the scale, the rate and growing leaves."""
        if not self._rows:
            raise ValueError("nothing to plot; call history.append(state) after each step")
        try:
            from gradtx.reporting.plots import draw
        except ModuleNotFoundError as error:
            raise ImportError("plotting needs matplotlib: install gradtx's extra `plot`") from error
        table, width = self._table(), len(self._keys)
        return draw(dict(zip(self._keys, table.T, strict=False)), self._paths, table[:, width:])

    def __repr__(self) -> str:
        return f"History of {len(self)} calls"
