"""Numba kernels on plain arrays. docs/architecture.md explains how they fit together."""
