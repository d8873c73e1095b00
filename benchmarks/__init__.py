"""Benchmarks. Run one with `python -m benchmarks.<name>`; docs/benchmarks.md gives the method."""

import os

# torch's best setting for fresh CPU tensors. It must be set before torch is imported.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
