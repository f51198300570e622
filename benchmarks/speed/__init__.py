"""Time through each interface, beside reference implementations."""
