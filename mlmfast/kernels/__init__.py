"""Triton kernels with their launchers, and the native module with its wrappers. Private."""
