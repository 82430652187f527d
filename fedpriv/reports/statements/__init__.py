"""Privacy statements, of a run and of a ledger."""
