"""Random valid chains, trees and calls against the plain model, on every executor."""

import itertools
import math

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.checks import DTYPES
from tests.conftest import GPU
from tests.core.model import is_valid
from tests.core.trial import BLOCKS, STAGES, TILES, Leaf, Trial, around, build
from tests.properties import quick

ORDERS = [order for n in range(1, 8) for order in itertools.permutations(STAGES, n)]
VALID = [order for order in ORDERS if is_valid(order)]
MICRO_BATCHES = ("scale", "unscale", "check", "clip", "accumulate", "reduce", "adam")
NO_WINDOW = ("scale", "reduce", "unscale", "check", "clip", "adam")

SMALL = [(), (0,), (1,), (9,), (3, 5), (2, 3, 2, 2), (1030,)]
LARGE = [leaf.shape for leaf in around(*TILES, *BLOCKS)]
LARGE += [(23, 89), (91, 91), (257, 256), (5, 7, 8, 8), (17, 11, 9, 10), (2**17 + 3,)]
LAYOUTS = ["contiguous", "transposed", "channels_last"]
LEAVES = st.builds(
    Leaf,
    st.sampled_from(SMALL) | st.sampled_from(LARGE),
    st.sampled_from(DTYPES),
    st.booleans(),
    st.sampled_from(LAYOUTS),
)
BUCKETS = st.sampled_from([4, 100, 4 * 2**11, 4 * 2**14 + 4, 10**6])
STRIDED = [
    Leaf((17, 11, 9, 10), layout="channels_last"),
    Leaf((257, 256), layout="transposed"),
    Leaf((23, 89), torch.bfloat16, tied=True, layout="transposed"),
]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def test_exactly_the_valid_orders_are_accepted():
    from gradtx.core.order import check_order

    stages = {name: build([name])._stages for name in STAGES}
    for order in ORDERS:
        chain = [stage for name in order for stage in stages[name]]
        if is_valid(order):
            check_order(chain)
        else:
            with pytest.raises(ValueError, match="A right order is"):
                check_order(chain)


class Training(RuleBasedStateMachine):
    members = None

    @initialize(
        order=st.sampled_from([o for o in VALID if len(o) > 5]) | st.sampled_from(VALID),
        leaves=st.lists(LEAVES, max_size=3),
        every=st.sampled_from([2, 1, 3, None]),
        max_norm=st.sampled_from([1.0, 30.0, math.inf]),
        ord=st.sampled_from([2, 1, 3, math.inf]),
        bucket_bytes=BUCKETS,
    )
    def start(self, **settings):
        self.trial = Trial(members=self.members, **settings)

    @rule(
        fault=st.sampled_from([None, None, None, math.nan, math.inf]),
        n=st.sampled_from([None, 0, 1, 4]),
        keyword=st.sampled_from(["weight", "count"]),
        flush=st.sampled_from([False, False, True]),
        donate=st.booleans(),
        missing=st.booleans(),
        layout=st.sampled_from([None, None, *LAYOUTS]),
    )
    def call(self, **options):
        self.trial.call(**options)

    @precondition(lambda self: not self.members)
    @rule(bucket_bytes=BUCKETS)
    def save_and_load(self, bucket_bytes):
        self.trial.save_and_load(bucket_bytes)


class Ensemble(Training):
    members = 2


@pytest.mark.sweep
@pytest.mark.parametrize("times", [1, slow(8)])
@pytest.mark.many_steps
def test_random_runs(backend, times):
    examples = {"torch": 60, "numba": 6, "triton": 8}[backend] * times
    run_state_machine_as_test(Training, settings=quick(examples, stateful_step_count=12))


@pytest.mark.sweep
@pytest.mark.parametrize("examples", [15, slow(200)])
def test_random_runs_under_vmap(examples):
    run_state_machine_as_test(Ensemble, settings=quick(examples, stateful_step_count=8))


# The few random examples of a slow executor may all be small. The trees below never are.


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("order", "ord", "bucket_bytes"),
    [
        (STAGES, 2, 4 * 2**14),
        slow(STAGES, math.inf, 10**7),
        slow(MICRO_BATCHES, 1, 4 * 2**11),
        slow(NO_WINDOW, 3, 4 * 2**16),
    ],
)
def test_leaves_at_every_edge(backend, order, ord, bucket_bytes, request):
    leaves, calls = [*around(*TILES, *BLOCKS), *STRIDED], 6
    if backend == "triton" and not GPU and not request.node.get_closest_marker("slow"):
        # The interpreter's time grows with the elements.
        leaves, calls = [Leaf((edge + 1,)) for edge in TILES + BLOCKS] + STRIDED[::2], 4
    Trial(order, leaves, bucket_bytes, every=2, max_norm=30.0, ord=ord).drill(calls)


def test_leaves_at_every_edge_under_vmap():
    leaves = [*around(*TILES, *BLOCKS), *STRIDED]
    Trial(STAGES, leaves, 4 * 2**14, members=2, every=2, max_norm=30.0, ord=2).drill()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("order", "ord", "members", "donate"),
    [
        (NO_WINDOW, 2, None, True),
        pytest.param(("check", "clip", "adam"), 2, 2, False, marks=pytest.mark.sweep),
        slow(NO_WINDOW, 2, 2, False),
        slow(STAGES, 2, None, False),
        slow(STAGES, math.inf, None, True),
        slow(MICRO_BATCHES, 1, None, True),
        slow(STAGES, 2, 2, False),
        slow(MICRO_BATCHES, 3, 2, False),
    ],
)
def test_under_inductor(order, ord, members, donate):
    leaves, settings = [STRIDED[0], STRIDED[2], Leaf((2**16 + 1,))], {"every": 2, "max_norm": 30.0}
    trial = Trial(order, leaves, 4 * 2**14, members=members, compiled=True, ord=ord, **settings)
    # Each other kind of call would be one more graph to compile.
    trial.drill(donate=donate, keyword="weight", missing=False, layout=None)
