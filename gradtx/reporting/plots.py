"""Drawing a history. The only module that needs matplotlib."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import MaxNLocator

from gradtx.core import outcomes

_LEAVES = 5


def draw(series: Mapping[str, np.ndarray], paths: Sequence[str], leaf_norms: np.ndarray) -> Any:
    calls, norm = np.arange(1, len(leaf_norms) + 1), series["grad_norm"]
    # A held call only repeats the last norm.
    measured = np.isin(series["outcome"], (outcomes.APPLIED, outcomes.SPIKE)) & np.isfinite(norm)
    rejected = np.isin(series["outcome"], (outcomes.NONFINITE, outcomes.SPIKE))
    rejected[1:] |= np.diff(series["skipped"]) > 0

    figure, grid = plt.subplots(2, 2, figsize=(10, 6), sharex=True, layout="constrained")
    norms, leaves, scales, rates = grid.flat
    if measured.any():
        norms.plot(calls[measured], norm[measured], marker=".", markersize=3, label="norm")
    if np.isfinite(series["max_norm"]).any():
        norms.plot(calls, series["max_norm"], "--", color="grey", label="clip threshold")
    _growth(leaves, calls[measured], paths, leaf_norms[measured])
    for axes, key in ((scales, "loss_scale"), (rates, "learning_rate")):
        if np.isfinite(series[key]).any():
            axes.plot(calls, series[key], drawstyle="steps-post" if axes is scales else "default")
        axes.set_xlabel("call")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))

    titles = ("Gradient norm", "Leaves whose norm grew most", "Loss scale", "Learning rate")
    for axes, title in zip(grid.flat, titles, strict=True):
        axes.set_title(title, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        if not axes.lines:
            axes.text(0.5, 0.5, "none", ha="center", color="grey", transform=axes.transAxes)
            axes.set_yticks([])
        elif axes is not rates and (np.asarray(axes.lines[0].get_ydata()) > 0).any():
            axes.set_yscale("log", base=2 if axes is scales else 10)
    for axes in (norms, scales) if rejected.any() else ():
        style = {"colors": "tab:red", "alpha": 0.4, "linewidth": 1, "label": "skipped"}
        axes.vlines(calls[rejected], 0, 1, transform=axes.get_xaxis_transform(), **style)
    if norms.get_legend_handles_labels()[0]:
        norms.legend(fontsize="small")
    return figure


def _growth(axes: Any, calls: np.ndarray, paths: Sequence[str], norms: np.ndarray) -> None:
    """The leaves whose last fifth stands highest above their first."""
    if not len(calls) or not paths:
        return
    fifth = max(1, len(calls) // 5)
    early, late = np.median(norms[:fifth], axis=0), np.median(norms[-fifth:], axis=0)
    growth = np.divide(late, early, out=np.where(late > 0, np.inf, 0), where=early > 0)
    top = np.argsort(-growth, kind="stable")[:_LEAVES]
    lines = [axes.plot(calls, norms[:, i], linewidth=1)[0] for i in top]
    labels = [f"{paths[i][-48:]} (x{growth[i]:,.{int(growth[i] < 10) * 2}f})" for i in top]
    for text in axes.legend(lines, labels, fontsize="small").get_texts():
        text.set_parse_math(False)
