"""Rewrites sm_100a PTX to run on Hopper. See docs/emulation.md. Section numbers are the PTX ISA's."""
