"""Building and launching CuTe DSL kernels: natively, emulated on Hopper, or compiled only."""
