"""Tensor, sequence and expert parallelism; see docs/parallelism.md."""
