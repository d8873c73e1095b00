"""A prepared call's guard: one native test that a request's tensors are like those it has seen."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradtx.core.state import State, check_tensors
from gradtx.runtime.leaves import GRADIENT, PARAMETER, read
from gradtx.runtime.reader import Reader
from gradtx.runtime.request import Pieces, Request
from gradtx_kernels.internals import any_requires_grad, lookalike_test
from gradtx_kernels.tensors import PLAIN, lies_in

# The gradients' pieces, the parameters', and the leaves that have no gradient.
Leaves = tuple[Sequence[Any], Pieces, Sequence[int]]


class Guard:
    """Checks one request in full, and then quickly recognises requests that are like it."""

    dtypes: tuple[Any, ...]  # Of each group's gradients.
    # The leaves that must be converted on each call. All others are regular.
    odd_grads: Sequence[int]
    odd_params: Sequence[int]
    plain = False  # Kernels can follow the tensors' addresses.
    may_ask_for_a_graph = True
    _grads: Reader | None = None
    _params: Reader | None = None

    @staticmethod
    def of(request: Request, reusable: bool) -> tuple["Guard", Leaves]:
        """Check a request in full, and name any leaf that is wrong."""
        guard, state, layout = Guard(), request.state, request.state._plan.layout
        params = request.params and read(layout, request.params, PARAMETER)
        grads = request.grads and read(layout, request.grads, GRADIENT, request.params)
        check_tensors(state._plan, state._tensors)
        guard.dtypes = grads.dtypes if grads else tuple(group.dtype for group in layout.groups)
        guard.odd_grads, guard.odd_params = (tree.odd if tree else () for tree in (grads, params))
        weights = params.pieces if params else ()
        leaves = (
            (grads.pieces, weights, _nones(grads.pieces)) if grads else _to_come(request, weights)
        )
        if reusable:
            guard._grads = (
                request.grads and grads and Reader(layout, request.grads, GRADIENT, grads)
            )
            guard._params = (
                request.params and params and Reader(layout, request.params, PARAMETER, params)
            )
            pieces = (x for x in (*leaves[0], *leaves[1]) if x is not None)
            guard.plain = PLAIN.issuperset(map(type, pieces)) and _is_plain(state)
            # The native test sees only local tensors, and only the regular ones.
            unseen = guard.odd_grads or guard.odd_params or layout.has_dtensors
            guard.may_ask_for_a_graph = bool(unseen) or any_requires_grad(guard._regular(request))
        return guard, leaves

    def learn(self, request: Request, params: bool) -> None:
        """Make the native test. It leaves out the parameters of a call that does not use them."""
        self._params = self._params if params else None
        self._fits = lookalike_test(self._regular(request))

    def _regular(self, request: Any) -> Sequence[Tensor]:
        grads = self._grads.regular(request.grads) if self._grads else ()
        params = self._params.regular(request.params) if self._params else ()
        assert grads is not None and params is not None
        if self._grads and self._grads.may_miss:
            grads = self._grads.with_blanks(grads)
        return *request.state._tensors.values(), *grads, *params

    def check(self, request: Any) -> Leaves | None:
        """The request's leaves, or None if they differ from those that the guard was made from."""
        reader, own = self._grads, self._params
        grads = reader.regular(request.grads) if reader else ()
        params = own.regular(request.params) if own else ()
        if grads is None or params is None:
            return None
        seen = reader.with_blanks(grads) if reader and reader.may_miss else grads
        if not self._fits(*request.state._tensors.values(), *seen, *params):
            return None
        if own and own.odd:
            params = own.completed(params, request.params, None)
        if not reader:
            return _to_come(request, params)
        if reader.odd:
            grads = reader.completed(grads, request.grads, request.params)
        return grads, params, () if grads is seen else _nones(grads)


def _nones(values: Sequence[Any]) -> list[int]:
    return [i for i, value in enumerate(values) if value is None]


def _to_come(request: Request, params: Pieces) -> Leaves:
    """The leaves of a call whose gradients arrive one by one.

    Of the gradients it has only those that the intake has kept for the rest of the call.
    """
    assert request.turns is not None
    grads = request.intake.grads if request.intake else [None] * len(request.turns)
    return grads, params, _nones(request.turns)


def _is_plain(state: State) -> bool:
    """Whether kernels can follow the addresses of the state's tensors.

    A stage's own tensors may have any memory order, as only its callback reads them.
    """
    own = {f"{stage}/{key}" for stage, keys in state._plan.trees.items() for key in keys}
    return all(
        type(x) in PLAIN and (key in own or lies_in(x, ())) for key, x in state._tensors.items()
    )
