"""Drawing a history. The only module that needs matplotlib."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from gradtx.core import outcomes

_LEAVES = 5
_GREW = 1.1  # Less than this is noise.
_POINTS = 80  # A longer line shows the medians of so many stretches.
_NAMED = 10  # Members that have a colour and a label of their own.
_TRACKED = {
    "update_norm": "Update norm",
    "param_norm": "Weight norm",
    "update_ratio": "Update norm over weight norm",
    "clipped": "Share of steps that were clipped",
}


class HistoryFigure(Figure):
    def close(self) -> None:
        plt.close(self)

    def _repr_mimebundle_(self, **_: Any) -> None:
        """A notebook is showing it, so pyplot must not show it again when the cell ends."""
        if "inline" in plt.get_backend():
            self.close()


def draw(
    series: Mapping[str, np.ndarray],
    paths: Sequence[str],
    leaf_norms: np.ndarray,
    members: Sequence[str],
) -> Any:
    """The arrays are by member, then by call. A single state is one member without a name."""
    calls, norm = 1 + np.arange(leaf_norms.shape[1]), series["grad_norm"]
    # A held call only repeats the last norm.
    measured = np.isin(series["outcome"], (outcomes.APPLIED, outcomes.SPIKE)) & np.isfinite(norm)
    rejected = series["outcome"] >= outcomes.NONFINITE
    rejected[:, 1:] |= np.diff(series["skipped"]) > 0

    tracked = {key: title for key, title in _TRACKED.items() if key in series}
    rows = 2 + len(tracked) // 2
    figure, grid = plt.subplots(
        rows,
        2,
        figsize=(10, 3 * rows),
        sharex=True,
        layout="constrained",
        FigureClass=HistoryFigure,
    )
    norms, leaves, scales, rates, *more = grid.flat
    colours = _colours(figure, members)
    for i, colour in enumerate(colours):
        _norm(norms, calls[measured[i]], norm[i, measured[i]], colour, alone=not members)
        for axes, key in ((scales, "loss_scale"), (rates, "learning_rate")):
            if np.isfinite(series[key][i]).any():
                steps = "steps-post" if axes is scales else "default"
                axes.plot(calls, series[key][i], color=colour, drawstyle=steps)
        applied = series["applied"][i] != 0
        for axes, key in zip(more, tracked, strict=True):
            middle = np.mean if key == "clipped" else np.median
            axes.plot(*_medians(calls[applied], series[key][i, applied], middle), color=colour)
    limits = np.unique(series["max_norm"][np.isfinite(series["max_norm"]).any(1)], axis=0)
    for limit in limits:
        norms.plot(calls, limit, "--", color="grey", label="clip threshold")
    _growth(leaves, calls, measured, leaf_norms, paths, members)

    titles = ("Gradient norm", "Leaves whose norm grew most", "Loss scale", "Learning rate")
    for axes, title in zip(grid.flat, [*titles, *tracked.values()], strict=True):
        axes.set_title(title, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        values = np.concatenate([[], *(line.get_ydata() for line in axes.lines)])
        if not axes.lines:
            word = "none grew" if axes is leaves and measured.any() else "none"
            axes.text(0.5, 0.5, word, ha="center", color="grey", transform=axes.transAxes)
            axes.set_yticks([])
        elif title == _TRACKED["clipped"]:
            axes.set_ylim(-0.05, 1.05)
        elif (values > 0).any() and (axes is not rates or (members and (values > 0).all())):
            axes.set_yscale("log", base=2 if axes is scales else 10)
    for axes in grid[-1]:
        axes.set_xlabel("call")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for i in np.flatnonzero(rejected.any(1)).tolist():
        # A member's marks are short, as others go on behind them.
        colour, top = (colours[i], 0.06) if members else ("tab:red", 1)
        style = {"colors": [colour], "alpha": 0.4, "linewidth": 1, "label": "skipped"}
        for axes in (norms, scales) if scales.lines else (norms,):
            axes.vlines(calls[rejected[i]], 0, top, transform=axes.get_xaxis_transform(), **style)
    handles, labels = norms.get_legend_handles_labels()
    if once := dict(zip(labels, handles, strict=True)):
        norms.legend(once.values(), once, fontsize="small")
    return figure


def _colours(figure: Figure, members: Sequence[str]) -> list[Any]:
    """One for each member, with a legend of all of them or of evenly spaced ones."""
    if not members:
        return ["C0"]
    count = len(members)
    colours = list(plt.colormaps["viridis"](np.linspace(0, 0.92, count)))
    named = np.linspace(0, count - 1, min(count, _NAMED)).round().astype(int)
    lines = [Line2D([], [], color=colours[i]) for i in named]
    labels = [members[i] for i in named]
    figure.legend(lines, labels, loc="outside right center", title="member", fontsize="small")
    return colours


def _medians(
    calls: np.ndarray, values: np.ndarray, middle: Any = np.median
) -> tuple[np.ndarray, np.ndarray]:
    if len(calls) <= 2 * _POINTS:
        return calls, values
    stretches = np.array_split(np.stack([calls, values]), _POINTS, axis=1)
    return tuple(np.array([middle(stretch, axis=1) for stretch in stretches]).T)


def _norm(axes: Any, calls: np.ndarray, norms: np.ndarray, colour: Any, alone: bool) -> None:
    """Behind the medians of a long run, a pale line keeps its spikes."""
    x, y = _medians(calls, norms)
    if alone and len(x) < len(calls):
        axes.plot(calls, norms, color=colour, alpha=0.3, linewidth=0.6)
    if len(x):
        marker = "." if alone or len(x) == 1 else ""
        axes.plot(x, y, color=colour, marker=marker, markersize=3, label="norm" if alone else "")


def _growth(
    axes: Any,
    calls: np.ndarray,
    measured: np.ndarray,
    norms: np.ndarray,
    paths: Sequence[str],
    members: Sequence[str],
) -> None:
    """The leaves whose last fifth stands highest above their first, each in its worst member."""
    growth = np.zeros((len(norms), len(paths)))
    for i in np.flatnonzero(measured.any(1)).tolist():
        own = norms[i, measured[i]]
        fifth = max(1, len(own) // 5)
        early, late = np.median(own[:fifth], axis=0), np.median(own[-fifth:], axis=0)
        growth[i] = np.divide(late, early, out=np.where(late > 0, np.inf, 0), where=early > 0)
    most, lines, labels = growth.max(0), [], []
    for leaf in np.argsort(-most, kind="stable")[: min(_LEAVES, (most >= _GREW).sum())]:
        i, times = int(growth[:, leaf].argmax()), most[leaf]
        lines += axes.plot(*_medians(calls[measured[i]], norms[i, measured[i], leaf]), linewidth=1)
        factor = f"{times:,.0f}" if 1e3 <= times < 1e6 else f"{times:.3g}"
        where = f" in member {members[i].partition(':')[0]}" if members else ""
        labels.append(f"{paths[leaf][-48:]} (x{factor}{where})")
    for text in axes.legend(lines, labels, fontsize="small").get_texts() if lines else ():
        text.set_parse_math(False)
