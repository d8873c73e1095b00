"""The picture of a history."""

import pytest
import torch
from torch.func import vmap

import gradtx as gx
from gradtx.reporting import live
from tests.checks import t

plt = pytest.importorskip("matplotlib.pyplot")
TX = gx.chain(gx.check_finite(), gx.clip_by_global_norm(1.0), gx.sgd(0.1))


@pytest.fixture(autouse=True)
def _no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def recorded(grads):
    history, state = gx.History(), TX.init(grads[0])
    for grad in grads:
        state = TX.update(grad, state)[1]
        history.append(state)
    return history


def words(legend):
    return [text.get_text() for text in legend.get_texts()]


def test_only_leaves_that_grew_are_listed_and_long_lines_are_smooth():
    trends = {"shrinks": -2, "steady": 0, "doubles": 1, "soars": 4}
    grads = [
        {name: 2 ** (trend * i / 800) * (0.5 + torch.rand(1)) for name, trend in trends.items()}
        for i in range(1000)
    ]
    leaves = recorded(grads).plot().axes[1]
    assert [label.split()[0] for label in words(leaves.get_legend())] == ["soars", "doubles"]
    assert all(len(line.get_xdata()) <= 100 for line in leaves.lines)
    calls, norms = map(torch.tensor, leaves.lines[0].get_data())
    assert (norms.log2() - calls / 200).abs().mean() < 0.2


def test_when_no_leaf_grew_it_says_so():
    leaves = recorded([t(3), t(2), t(1)]).plot().axes[1]
    assert not leaves.lines and leaves.texts[0].get_text() == "none grew"


def test_a_batch_has_a_line_for_each_member():
    history = gx.History()
    state = gx.set_hyperparams(vmap(TX.init)(torch.zeros(3, 1)), learning_rate=t(1, 2, 4))
    for i in range(4):
        state = vmap(TX.update)(t(1, 2**i, torch.inf if i == 1 else 3)[:, None], state)[1]
        history.append(state)
    figure = history.plot()
    norms, leaves, _, rates = figure.axes
    drawn = [line.get_ydata().tolist() for line in norms.lines]
    assert drawn == [[1, 1, 1, 1], [1, 2, 4, 8], [3, 3, 3], [1, 1, 1, 1]]  # The last is the limit.
    assert [line.get_ydata()[-1] for line in rates.lines] == [1, 2, 4]
    assert words(figure.legends[0]) == [f"{i}: learning_rate {2**i}" for i in range(3)]
    assert words(leaves.get_legend()) == [" (x8 in member 1)"]


def test_a_script_can_still_show_the_figure_and_live_costs_it_nothing():
    history = gx.History(live=True)
    history.append(TX.init(t(0)))
    assert not plt.get_fignums()
    assert history.plot() is plt.gcf()


LOOP = """
for _ in range({}):
    state = tx.update(torch.ones(1), state)[1]
    history.append(state)
    clock[0] += 0.25
"""
SETUP = f"""
import torch, gradtx as gx, {live.__name__} as live
clock, drawn, tx = [0.0], [], gx.clip_by_global_norm(1.0)
live.monotonic = lambda: clock[0]
class Counted(gx.History):
    def plot(self):
        drawn.append(len(self))
        return super().plot()
history, state = Counted(live=True), tx.init(torch.ones(1))
"""


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
def test_each_cell_of_a_notebook_shows_one_picture():
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    cells = [SETUP, LOOP.format(7), LOOP.format(1), "print(drawn)"]
    cells += ["history.plot()", "history.plot();", "figure = history.plot()\nfigure"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    outputs = [cell.outputs for cell in nbclient.NotebookClient(notebook).execute().cells]
    pictures = [sum("image/png" in x.get("data", {}) for x in cell) for cell in outputs]
    assert pictures == [0, 1, 1, 0, 1, 1, 1]
    assert outputs[3][0].text == "[1, 5, 7, 8]\n"  # Once a second, and when the cell ends.
