"""The rules that lower each instruction. Importing a module enters its rules in the table."""

from . import arithmetic, conversions, memory, synchronization, tcgen05, tma
from .table import Rule, find_rule

__all__ = ["Rule", "arithmetic", "conversions", "find_rule", "memory", "synchronization", "tcgen05", "tma"]
