"""From releases to (epsilon, delta): the accountants, planning and the ledger."""
