"""Checkpoints that the release wrote on two ranks still load, and training goes on as it did."""

import os
from unittest import mock

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import gradtx as gx
from tests.checks import copy_of
from tests.ranks.pool import on_ranks
from tests.release.checkpoints import RANK_OPTIMIZERS, Bridged, Functional, distributed_case
from tests.release.records import FOLDER, assert_matches, load, report_of


def plain_torch():
    """So many chains would take long to compile. The ranks do not see pytest's fixtures."""
    return mock.patch.dict(os.environ, GRADTX_BACKEND="torch")


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", RANK_OPTIMIZERS)
@on_ranks(2)
def test_each_ranks_optimizer_resumes(name, saved_again):
    case, record = RANK_OPTIMIZERS[name], copy_of(load(f"optimizers_rank{dist.get_rank()}")[name])
    with plain_torch():
        training = Bridged(case, record["seed"], ranks=2).load(record["saved"])
        if saved_again:
            training = Bridged(case, record["seed"], ranks=2).load(training.save())
        del record["saved"]["state"]
        assert_matches(training.seen(), record["saved"])
        assert_matches(training.finish(), record["end"])


@on_ranks(2)
def test_the_other_ranks_file_is_refused():
    record = load(f"optimizers_rank{1 - dist.get_rank()}")["small_buckets"]
    training = Bridged(RANK_OPTIMIZERS["small_buckets"], record["seed"], ranks=2)
    with pytest.raises(ValueError, match=f"rank {1 - dist.get_rank()} of 2"):
        training.load(copy_of(record["saved"]))


@pytest.mark.parametrize(("bucket_bytes", "scatter"), [(32, True), (2**25, True), (32, False)])
@on_ranks(2)
def test_a_distributed_checkpoint_resumes(bucket_bytes, scatter):
    record = load("distributed")
    training = Functional(distributed_case(bucket_bytes, scatter), record["seed"], ranks=2)
    saved = gx.state_dict(training.state)
    dcp.load(saved, checkpoint_id=FOLDER / "distributed")
    training.load(record["saved"] | {"state": saved})
    assert_matches(report_of(training.state), record["saved"]["report"])
    assert_matches(training.finish(donate=True), record["end"])
