import dataclasses
import math
from html.parser import HTMLParser

import pytest

import gradtx as gx
from tests.checks import feed, t

TX = gx.chain(
    gx.scale_loss(), gx.unscale(), gx.check_finite(), gx.clip_by_global_norm(1.0), gx.sgd(0.1)
)
GOOD = {"a": 65536 * t(3), "b": 65536 * t(4, 0)}
BAD = {"a": t(1), "b": t(math.inf, math.nan)}


def test_a_skip_is_explained(backend):
    report = gx.report(feed(TX, [GOOD, GOOD, BAD])[1])
    assert str(report) == (
        "Step 3 was skipped: the gradient was not finite in b (1 NaN, 1 inf). The loss scale went "
        "from 65536 to 32768. That is 1 skip in a row, which is normal while the scale settles: "
        "no action is needed."
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.step = 0


def test_offenders_are_kept_through_good_steps():
    report = gx.report(feed(TX, [BAD, GOOD])[1])
    assert (report.applied, report.reason, report.offenders) == (True, None, (("b", 1, 1),))
    assert report.leaf_norms == {"a": 6, "b": 8}
    expected = {"applied": 1, "step": 1, "skipped": 1, "skipped_in_a_row": 0, "grad_norm": 10}
    assert report.scalars() == expected | {"loss_scale": 32768, "learning_rate": 0.1, "stuck": 0}


def test_ten_skips_without_a_dynamic_scale_are_stuck():
    assert [gx.report(feed(gx.check_finite(), [BAD] * n)[1]).stuck for n in (9, 10)] == [
        False,
        True,
    ]
    assert not gx.report(feed(TX, [BAD] * 10)[1]).stuck


def test_metrics_have_fixed_keys_and_agree_with_the_report():
    state = feed(TX, [GOOD])[1]
    numbers = gx.metrics(state)
    assert {key: float(value) for key, value in numbers.items()} == gx.report(state).scalars()
    bare = gx.metrics(gx.identity().init(t(1)))
    assert list(bare) == list(numbers) and all(value.ndim == 0 for value in bare.values())


class Tags(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_views_stay_short_and_names_stay_text(tmp_path):
    name, tied = "<script>alert('$x$')</script>", t(1)
    params = {name: tied, "twin": tied} | {f"layer{i}": t(1) for i in range(10_000)}
    tx = gx.chain(gx.check_finite(), gx.adamw(0.1, mask=[name, "twin"]))
    grads = {key: t(math.nan) for key in params}
    state = tx.step(grads, tx.init(params), params)[1]
    for shown in (tx, state, gx.report(state)):
        page = Tags(shown._repr_html_())
        assert page.tags <= {"div", "strong", "table", "tr", "th", "td"}
        assert "<script>alert(" in page.text and len(page.text) < 2000
        assert "<script>alert(" in repr(shown) and len(repr(shown).splitlines()) < 40


def test_history_records_and_plots(tmp_path):
    pytest.importorskip("matplotlib").use("agg")
    import matplotlib.pyplot as plt

    params, history = {"steady": t(0), "_grows$^$": t(0)}, gx.History()
    state = TX.init(params)
    for i in range(10):
        grads = {"steady": t(math.inf if i == 4 else 1), "_grows$^$": t(2.0**i)}
        params, state = TX.step(
            {k: gx.scaled(g, state) for k, g in grads.items()}, state, params, donate=True
        )
        history.append(state)
    assert history["step"].tolist() == [1, 2, 3, 4, 4, 5, 6, 7, 8, 9]
    figure = history.plot()
    figure.savefig(tmp_path / "history.png")
    norms, leaves = figure.axes[:2]
    assert [text.get_text() for text in norms.get_legend().get_texts()] == [
        "norm",
        "clip threshold",
        "skipped",
    ]
    assert [segment[0][0] for segment in norms.collections[0].get_segments()] == [5]
    assert leaves.get_legend().get_texts()[0].get_text().startswith("_grows")
    plt.close(figure)


@pytest.mark.parametrize(
    "stages",
    [
        (gx.sgd(1.0), gx.scale_by_schedule(lambda step: 0.5**step)),
        (gx.scale_by_schedule(gx.linear_schedule(1.0, 0.0, 2)), gx.sgd(1.0)),
        (gx.sgd(2.0), gx.scale(0.25)),
        (gx.sgd(2.0), gx.scale_by_learning_rate(0.25, flip_sign=False)),
        (gx.scale(7.0), gx.scale_by_sign(), gx.scale(0.25), gx.sgd(2.0)),
        (gx.sgd(0.5), gx.masked(gx.scale(3.0), "b")),
    ],
)
def test_the_reported_rate_is_the_one_that_is_applied(stages):
    tx, grads = gx.chain(*stages), {"a": t(1), "b": t(1)}
    state = feed(tx, [grads])[1]
    assert gx.report(state).learning_rate == -tx.update(grads, state)[0]["a"] == 0.5
