"""Whole jobs that the command line runs."""
