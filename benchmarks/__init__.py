"""Benchmarks against the strongest peers, and the tools that count, inspect and tune the kernels."""
