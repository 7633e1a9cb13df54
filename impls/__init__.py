"""Adapters. Each is a function under `difftest.implementation`, as a user would write one."""
