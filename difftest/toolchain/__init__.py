"""Front ends: how a kernel's compiler is cached, cross-compiled, and handed to the emulation."""
