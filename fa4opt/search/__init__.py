"""The loop: a surrogate proposes, one judge decides, and the ledger keeps the record."""
