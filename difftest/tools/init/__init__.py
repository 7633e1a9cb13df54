"""`difftest init`: tries a kernel on small inputs, and writes the decorator that fits it."""
