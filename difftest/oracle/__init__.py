"""The oracle: a float64 reference, and bounds on what rounding can explain. See docs/oracle.md."""
