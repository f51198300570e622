"""The OpenFX host layer: a C shim in the host's process, and a Python worker beside it."""
