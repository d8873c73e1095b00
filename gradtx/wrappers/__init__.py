"""Transforms that are made around other transforms."""
