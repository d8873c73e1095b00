"""Each form that a release has written opens whole, and goes on as torch's AdamW does."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import gradtx as gx
from tests.checks import assert_close
from tests.ranks.pool import run
from tests.ranks.training import plain_torch, weights
from tests.release import forms
from tests.release.forms import END, FORMS, RELEASES, SAVED
from tests.release.records import FOLDER

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def resume(release, spread, form):
    oracle, (model, optimizer) = forms.network(), forms.started(spread)
    stock = torch.optim.AdamW(oracle.parameters(), 0.1, weight_decay=0.1)
    forms.train(oracle, stock, range(END), release)
    with plain_torch:
        forms.train(
            model, gx.Optimizer(model, gx.adamw(0.1, weight_decay=0.1)), range(SAVED), release
        )
        forms.load(release, spread, form, model, optimizer)
        assert gx.report(optimizer).step == SAVED
        forms.train(model, optimizer, range(SAVED, END), release)
    assert_close(weights(model), weights(oracle), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("release", "spread", "form"),
    [(r, spread, form) for r in RELEASES for spread in FORMS for form in forms.forms_of(r, spread)],
)
def test_it_resumes(release, spread, form):
    if (spread, form) == ("fsdp2", "optimizer.pt") and torch.__version__ < "2.13":
        pytest.skip("it holds DTensors that torch 2.13 pickled")
    resume(release, spread, form) if spread == "alone" else run(2, resume, release, spread, form)


def counts(state):
    saved = gx.state_dict(state)
    return [int(saved.get(f"scale_by_adam/count/{x}", -1)) for x in ("weight", "bias")]


def test_a_folder_gives_a_functional_state_each_leafs_count():
    state = gx.adamw(0.1).init(gx.params(forms.network()))
    dcp.load(saved := gx.state_dict(state), checkpoint_id=FOLDER / "7bb7b4d" / "alone_flat")
    assert counts(gx.load_state_dict(state, saved)) == [3, 2]


def test_a_functional_folder_gives_an_optimizer_the_shared_count(tmp_path):
    tx, params = gx.chain(gx.accumulate(2), gx.adamw(0.1)), gx.params(forms.network())
    state, optimizer = tx.init(params), gx.Optimizer(forms.network(), tx, own_loop=True)
    for _ in range(5):
        state = tx.update(params, state, params)[1]
    dcp.save(gx.state_dict(state), checkpoint_id=tmp_path)
    dcp.load(saved := gx.state_dict(optimizer), checkpoint_id=tmp_path)
    assert counts(gx.load_state_dict(optimizer, saved)) == [2, 2]
    assert gx.state_dict(optimizer)["accumulate/seen/bias"] == 1
    assert gx.state_dict(state)["format_version"] == 3


def test_a_folder_that_lacks_a_moment_is_still_refused():
    optimizer = gx.Optimizer(forms.network(), gx.chain(gx.adamw(0.1), gx.trace(0.5)))
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*trace"):
        dcp.load(gx.state_dict(optimizer), checkpoint_id=FOLDER / "7bb7b4d" / "alone_flat")
