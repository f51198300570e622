"""Check a finished removal, without a ground truth, for what a supervisor would reject."""
