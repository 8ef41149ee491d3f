"""CUDA or CPU, the ranks of a run, and every patch of another package."""
