"""Writes the folders that NVIDIA's Triton and DeepStream load."""
