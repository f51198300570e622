"""Cache keys, records and stored formats."""
