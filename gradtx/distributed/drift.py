"""Detecting data ranks that have drifted apart, from a few numbers added to an all-reduce."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradtx.distributed.process_group import ProcessGroup, has_peers
from gradtx.distributed.topology import Topology
from gradtx_kernels.mailbox import Mailbox

_PRIME = 16_777_213  # So that float32 holds a fingerprint.
_ROUNDING = 1e-9  # Ranks on other hardware may differ in the last bits of a schedule.


def fingerprint(flats: Sequence[Tensor]) -> Tensor:
    """A positive number that changes with the tensors' bits. It does not wait for the device."""
    device = flats[0].device
    sums = torch.stack([_word_sum(flat.detach()).to(device) for flat in flats])
    places = torch.arange(1, 1 + len(flats), device=device) * 7919 % _PRIME
    return (sums % _PRIME * places % _PRIME).sum() % _PRIME + 1


def _word_sum(flat: Tensor) -> Tensor:
    """The sum of a tensor's bytes, read as 64-bit words.

    At that width the sum needs no copy, and does not wrap to 0 for a constant tensor.
    """
    if not flat.numel():
        return flat.new_zeros((), dtype=torch.int64)
    octets = flat.resolve_conj().contiguous().view(torch.uint8)
    if len(octets) % 8 or octets.storage_offset() % 8:
        octets = pad(octets, (0, -len(octets) % 8)).clone()
    return octets.view(torch.int64).sum()


def refuse_unknown_peers(topology: Topology, what: str) -> None:
    """Raise if there are other ranks, and no mesh or process group says what they do.

    They may be replicas under DDP, or may each train a model of their own.
    """
    if has_peers() and topology.process_group is None and topology.mesh is None:
        raise ValueError(
            f"{what}, so replicas under DDP would drift apart. Use gx.shard_reduce in place of "
            "DDP, or pass init the mesh= of the ranks that train this model, if only this one"
        )


class DriftCheck:
    """All-reduces a row, and raises if it shows that the data ranks have drifted apart.

    The row starts with three numbers for each rank: whether it has flushed, the fingerprint of its
    parameters, and the digest of its hyperparameters.
    """

    def __init__(self, ranks: ProcessGroup) -> None:
        self.ranks, self.mailbox = ranks, Mailbox()

    def __call__(self, row: Tensor) -> None:
        ranks, size = self.ranks, self.ranks.size
        ranks.all_reduce([row])
        heard = self.mailbox.exchange(row, 3 * size) or []
        early = [rank for rank, flag in zip(ranks.ranks, heard[:size], strict=False) if flag]
        if 0 < len(early) < size:
            raise RuntimeError(
                f"only the ranks {early} closed this window with flush=True, so they are no longer "
                "in step with the others; pass it on all ranks in the same call"
            )
        prints = {
            x: rank for rank, x in zip(ranks.ranks, heard[size : 2 * size], strict=False) if x
        }
        if len(prints) > 1:
            a, b, *_ = sorted(prints.values())
            raise RuntimeError(
                f"the data ranks {a} and {b} hold different parameters; seed or load them alike, "
                "or broadcast rank 0's"
            )
        digests = dict(zip(ranks.ranks, heard[2 * size :], strict=False))
        for rank, digest in digests.items():
            if abs(digest - digests[ranks.ranks[0]]) > _ROUNDING:
                raise RuntimeError(
                    f"the data ranks {ranks.ranks[0]} and {rank} have different hyperparameters, "
                    "such as the learning rate, or step counts; set, schedule and load them alike "
                    "on all ranks"
                )
