"""CUDA kernels for what torch does in many small steps. The torch code stays the rule, and their test."""
