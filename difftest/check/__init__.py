"""The one sequence of calls and checks that a case is put through, in the process that has the kernel."""
