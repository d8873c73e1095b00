"""`optimizer.state`, whose entries a caller may change, remove or replace until the next call."""

from collections import defaultdict
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradtx.bridge.entries import WINDOW, paths_of, split
from gradtx.bridge.state_dicts import entries_in, nested
from gradtx.bridge.training import Training
from gradtx.checkpoint.local import local_entries, rank_entry
from gradtx.distributed.dtensors import local
from gradtx.internals import version_of
from gradtx.layout.paths import listed


class _Entries(dict[str, Any]):
    """One parameter's entries. It tells the loan when one of them is replaced."""

    loan: "Loan"

    def __setitem__(self, key: str, value: Any) -> None:
        old = self.get(key)
        super().__setitem__(key, value)
        if old is not value:
            self.loan.replaced(old)

    def __missing__(self, key: str) -> NoReturn:
        raise KeyError(
            f"{key}: this parameter has {listed(list(self))}. A moment in 8 bits has no view; to "
            "reset it, remove the parameter's entry from optimizer.state"
        )

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class Loan:
    """The entries that `optimizer.state` has handed out, until `take_back` loads any changes."""

    def __init__(self, training: Training, as_saved: bool) -> None:
        """`as_saved` asks for the keys of `state_dict()`, in place of torch's names."""
        self.as_saved, self._training = as_saved, training
        self.state: defaultdict[Tensor, Any] = defaultdict(dict)
        self._views: set[int] = set()  # The ids of the entries that lie in the moments' memory.
        if as_saved or not training.hollow:
            entries = local_entries(training.filled())
            slots = {chunks.name for chunks in training.state._plan.chunks}
            own = split(training.state._plan, entries)[0].values()
            moments = {id(x) for by in own for k, x in by.items() if k.partition(":")[0] in slots}
            for name, lent in nested(training, entries, as_saved).items():
                self.state[training.parameters.trained[name]] = mine = _Entries(lent)
                mine.loan = self
            self._views = moments
        self._lent, self._touched = _marks(self.state), False

    def replaced(self, old: Any) -> None:
        """Note that the entry `old` was replaced, and free the moments once all have been.

        A framework that moves every moment elsewhere, as Lightning does, means to free them.
        """
        self._touched = True
        if id(old) in self._views:
            self._views.remove(id(old))
            if not self._views:
                self._training.hollow_out()

    def take_back(self) -> None:
        """Load what the caller has left. The moments and counts that it removed start afresh."""
        training, self._views = self._training, set()
        if not self._touched and _marks(self.state) == self._lent:
            return
        names = {p: name for name, p in training.parameters.trained.items()}
        by_name = {names[p]: own for p, own in self.state.items() if p in names}
        if self.state and not by_name:  # All its parameters have since been replaced.
            return
        state = training.filled()
        before = local_entries(state)
        entries = split(state._plan, before)[1] | rank_entry(state)
        entries |= {key: value for key, value in before.items() if key.startswith(WINDOW)}
        entries |= entries_in(training, by_name)
        training.load(entries, collective=False, new=list(paths_of(state._plan).values()))


def _marks(state: dict[Tensor, Any]) -> dict[tuple[int, str], tuple[Any, ...]]:
    """A mark for each entry, which changes if it is replaced, written to or given new `.data`."""
    return {
        (id(p), key): (id(value), version_of(value), _address(value))
        for p, own in state.items()
        for key, value in own.items()
    }


def _address(value: Any) -> int:
    dense = isinstance(value, Tensor) and value.layout == torch.strided
    return local(value).data_ptr() if dense else 0
