"""Serves bundles with NVIDIA Triton Inference Server."""
