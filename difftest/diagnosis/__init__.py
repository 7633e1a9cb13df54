"""Saying what is wrong with a failing output, and where."""
