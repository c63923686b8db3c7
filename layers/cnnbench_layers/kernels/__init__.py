"""Kernels and their launchers. Each is imported on first use."""
