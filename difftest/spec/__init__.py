"""Cases and suites: what to test, as plain data. Nothing here imports torch."""
