"""The search on a GPU: a fused Triton step, replayed as CUDA graphs."""
