"""Optimizers: short chains over the transforms."""
