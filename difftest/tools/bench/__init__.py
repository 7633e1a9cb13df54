"""Timing kernels, and telling whether one is slower than another."""
