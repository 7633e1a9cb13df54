"""The commands that are built on runs: gate, bisect, bench, audit and capture."""
