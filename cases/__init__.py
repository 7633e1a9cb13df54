"""The shipped suites, and the ledger of known failures."""
