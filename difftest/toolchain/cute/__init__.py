"""The front end for CuTe DSL."""
