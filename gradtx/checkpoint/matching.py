"""Comparing a checkpoint's entries with those that a state expects."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradtx.checkpoint import overrides, schema
from gradtx.checkpoint.counts import SEEN, counted_paths, is_leaf_count
from gradtx.checkpoint.names import with_own_paths, with_own_stages
from gradtx.checkpoint.narrow import Coded
from gradtx.checkpoint.schema import Outline
from gradtx.core.state import State
from gradtx.layout.paths import listed

logger = logging.getLogger("gradtx")


@dataclass(frozen=True)
class Match:
    """The result of comparing a checkpoint with what a state expects."""

    found: dict[str, Tensor]  # The entries that fit, under the state's keys.
    missing: list[str]
    unknown: list[str]
    misfits: dict[str, str]  # For each key, what is wrong with its entry.
    problems: list[str]

    def require(self, new: Collection[str], spare: Collection[str]) -> None:
        """Raise unless all fits. Only the `new` leaves' entries and `spare` keys may be missing."""
        endings = tuple(separator + path for path in new for separator in "./")
        problems = list(self.problems)
        if missing := [key for key in self.missing if not (key.endswith(endings) or key in spare)]:
            problems.append(f"it lacks {listed(missing, 8)}")
        if self.unknown:
            problems.append(f"it has {listed(self.unknown, 8)}, which the state does not")
        problems += [why for key, why in self.misfits.items() if not (new and key in schema.ROWS)]
        if problems:
            raise ValueError(
                f"the checkpoint does not fit this state: {'; '.join(problems[:8])}. Load it into "
                "the chain and parameters that saved it, or pass strict=False to keep what fits"
            )

    def log(self) -> None:
        done = []
        if fresh := [*self.missing, *(key for key in self.misfits if key not in schema.ROWS)]:
            done.append(f"kept fresh state for {listed(fresh, 8)}")
        if self.unknown:
            done.append(f"dropped {listed(self.unknown, 8)}")
        done += [f"dropped a hyperparameter, as {problem}" for problem in self.problems]
        if done:
            logger.warning("Loading the checkpoint %s.", "; ".join(done))


def match(state: State, saved: Mapping[str, Any], expected: Outline, others: set[str]) -> Match:
    """Pair saved entries with expected ones. `others` are other pipeline stages' keys."""
    counted = {key: [f"{key}/{x}" for x in own] for key, own in counted_paths(state._plan).items()}
    saved = with_own_paths(saved, others.union(expected, *counted.values()))
    saved = {key: value for key, value in saved.items() if key in expected or key not in others}
    saved = with_own_stages(saved, expected)
    counts = {key: value for key, value in saved.items() if is_leaf_count(key, saved)}
    saved = {key: value for key, value in saved.items() if key not in counts}
    hyperparams = {key: saved.pop(key) for key in list(saved) if key.startswith(overrides.PREFIX)}
    found, problems = overrides.placed(state, hyperparams)
    groups = {key: saved.pop(key) for key in list(saved) if key.startswith(schema.GROUPS)}
    if apart := [key for key, value in groups.items() if not value.isnan()]:
        problems.append(f"only a gx.Optimizer with the same param groups can hold {listed(apart)}")

    misfits, missing = {}, []
    for key in (key for key in expected if key not in found):
        if key not in saved:
            missing.append(key)
        elif why := _misfit(value := saved.pop(key), *expected[key]):
            misfits[key] = f"{key!r} is {why}"
        else:
            found[key] = value
    for key, wanted in counted.items():
        if key in found and any(own.startswith(f"{key}/") for own in counts):
            missing += [own for own in wanted if own not in counts]
        for own in (own for own in wanted if own in counts):
            if why := _misfit(counts[own], (), torch.int64):
                misfits[own] = f"{own!r} is {why}"
            else:
                found[own] = counts[own]

    missing, unknown = ([key for key in keys if _is_needed(key)] for keys in (missing, saved))
    # These entries go by the leaves' positions, and the leaves may have changed.
    for key in schema.ROWS if missing or unknown else ():
        found.pop(key, None)
    return Match(found, missing, unknown, misfits, problems)


def _is_needed(key: str) -> bool:
    """Whether it is an error for only one of checkpoint and state to have this key.

    A parameter has a master copy only in half precision, and only some windows keep counts.
    """
    return not key.startswith("master_weights") and key != SEEN


def _misfit(value: Any, shape: tuple[int, ...], dtype: torch.dtype) -> str | None:
    if not isinstance(value, Tensor | Coded) or value.is_meta:
        return f"a {type(value).__name__}, not a tensor with values"
    if isinstance(value, Tensor) and value.layout != torch.strided:
        return "a sparse tensor, not a dense one"
    if value.shape != shape or _kind(value.dtype) != _kind(dtype):
        return f"{value.dtype} {tuple(value.shape)}, not {dtype} {shape}"
    return None


def _kind(dtype: torch.dtype) -> Any:
    return "complex" if dtype.is_complex else "real" if dtype.is_floating_point else dtype
