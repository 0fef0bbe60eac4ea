"""Constrained beam search and its proof, over interchangeable kernels."""
