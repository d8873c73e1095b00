"""Optimizers and wrappers that optax keeps in its `contrib`."""

from gradtx.optimizers.muon import muon, scale_by_muon

__all__ = ["muon", "scale_by_muon"]
