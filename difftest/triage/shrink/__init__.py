"""Shrinking: rerunning a kernel to find its smallest failure, and what is made of that."""
