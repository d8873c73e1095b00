"""Large and strided leaves, cut into real buckets and slices, against the plain model."""

import pytest

from tests.core.trial import BLOCKS, STAGES, Leaf, Trial, around
from tests.ranks.pool import on_ranks


@pytest.mark.sweep
@pytest.mark.parametrize("bucket_bytes", [4 * 2**13 + 4, 10**7])
@on_ranks(2)
def test_slices_cross_the_edges_of_blocks(bucket_bytes):
    """The ranks draw the same gradients, so their mean is the model's gradient."""
    leaves = [
        *around(*BLOCKS),
        Leaf((17, 11, 9, 10), layout="channels_last"),
        Leaf((257, 256), tied=True, layout="transposed"),
    ]
    trial = Trial(STAGES, leaves, bucket_bytes, every=2, max_norm=30.0, ord=2)
    trial.drill(calls=5)
    trial.save_and_load(4 * 2**14)
    trial.drill(calls=1)
