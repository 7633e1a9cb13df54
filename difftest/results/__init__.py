"""Results: their format, storage, the ledger of known failures, and the verdict. No torch here."""
