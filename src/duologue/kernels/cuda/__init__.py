"""Triton kernels under `Linear` and attention, for NVIDIA GPUs."""
