"""`History`: a record of many calls, and its picture."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradtx.core import outcomes
from gradtx.core.members import batch_shape, member_names, settings
from gradtx.core.plan import OVERRIDES
from gradtx.core.state import State, check_tensors, state_of
from gradtx.reporting.live import LivePicture
from gradtx.reporting.metrics import metrics
from gradtx.transformation.tuning import current


class History:
    """Records states as training goes, without waiting for the device, and plots them.

    Each record keeps a few numbers and one norm for each leaf.

    Args:
        live: In a notebook, show the plot while the loop runs. It is drawn at most once a second,
            takes at most a tenth of the time, and waits for the device only then.

    >>> tx, history = gx.chain(gx.clip_by_global_norm(1.0), gx.sgd(0.1)), gx.History()
    >>> state = tx.init(torch.zeros(2))
    >>> for size in (1.0, 2.0):
    ...     _, state = tx.update(size * torch.tensor([3.0, 4.0]), state)
    ...     history.append(state)
    >>> history["grad_norm"]
    array([ 5., 10.])
    """

    def __init__(self, *, live: bool = False) -> None:
        self._rows: list[Tensor] = []
        self._keys: list[str] = []
        self._paths: tuple[str, ...] = ()
        self._settings: Any = None  # The last state's hyperparameters, which name its members.
        self._live = LivePicture(self.plot) if live else None

    def append(self, state: State) -> None:
        """Record a state, a batch of states, or a `gx.Optimizer`.

        >>> tx, history = gx.sgd(0.1), gx.History()
        >>> history.append(tx.init(torch.zeros(2)))
        >>> len(history)
        1
        """
        state = state_of(state, moments=False)
        plan, shape = state._plan, batch_shape(state._plan, state._tensors)
        if not shape:
            check_tensors(plan, state._tensors)
        paths, norms = plan.layout.paths, state._read(outcomes.LEAF_NORMS).detach()
        if torch.func.debug_unwrap(norms).ndim != norms.ndim:
            raise ValueError("a History cannot record under vmap; append the batch that it returns")
        values = metrics(state)
        pairs = zip(plan.names, state._stages, strict=True)
        limits = current(state, "max_norm")
        limit = next((limits[n] for n, stage in pairs if n in limits and not stage.masks), None)
        values["max_norm"] = norms.new_full((), math.nan) if limit is None else limit
        values["outcome"] = state._read(outcomes.OUTCOME).detach()
        known = self._rows and (self._paths, self._rows[0].shape[:-1], self._keys)
        if known and (paths, shape, list(values)) != known:
            raise ValueError(
                "this state has other leaves or members than the ones before, or track_norms has "
                "come or gone; start a new History"
            )
        scalars = torch.stack([x.to(norms.dtype).expand(shape) for x in values.values()], -1)
        self._rows.append(torch.cat([scalars, norms], -1))
        self._keys, self._paths = list(values), paths
        self._settings = list(state._chain.declared), state._tensors[OVERRIDES].detach()
        if self._live:
            self._live.refresh()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, key: str) -> np.ndarray:
        """One of the keys of `metrics`, or `"max_norm"`, by record and then by member."""
        if self._rows and key not in self._keys:
            raise KeyError(f"{key!r} is not recorded; use one of {self._keys}")
        return self._table()[..., self._keys.index(key)] if self._rows else np.zeros(0)

    def _table(self) -> np.ndarray:
        return torch.stack([row.cpu() for row in self._rows]).numpy()

    def _members(self) -> list[str]:
        """For a batch, each member's index and the hyperparameters that set it apart."""
        if not (shape := self._rows[0].shape[:-1]):
            return []
        swept = {name: x for name, x in settings(*self._settings).items() if len(set(x)) > 1}
        names = member_names(shape)
        values = ([f"{key} {x[i]}" for key, x in swept.items() if x[i]] for i in range(len(names)))
        return [f"{n}: {', '.join(x)}" if x else n for n, x in zip(names, values, strict=True)]

    def plot(self) -> Any:
        """A matplotlib figure of the norm and its limit, the scale, the rate and growing leaves.

        Under `track_norms` it also shows the norms of updates and weights, their ratio, and how
        often the clip was active. A batch has a line for each member.
        Long lines show medians over short stretches.

        >>> tx, history = gx.sgd(0.1), gx.History()
        >>> history.append(tx.init(torch.zeros(2)))
        >>> figure = history.plot()
        >>> figure.close()
        """
        if not self._rows:
            raise ValueError("nothing to plot; call history.append(state) after each step")
        try:
            from gradtx.reporting.plots import draw
        except ModuleNotFoundError as error:
            raise ImportError("plotting needs matplotlib: install gradtx's extra `plot`") from error
        table, width = self._table(), len(self._keys)
        table = table.reshape(len(table), -1, table.shape[-1]).swapaxes(0, 1)
        series = {key: table[..., i] for i, key in enumerate(self._keys)}
        return draw(series, self._paths, table[..., width:], self._members())

    def __repr__(self) -> str:
        return f"History of {len(self)} calls"
