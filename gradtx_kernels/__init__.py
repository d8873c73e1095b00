"""The IR behind gradtx, and the back ends that print and launch its kernels.

This package is internal: its names may change in any release.
"""
