"""Inputs: a function of the case alone, with the same bits on every device."""
