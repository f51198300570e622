"""Exemplar-based inpainting: the patch search, and the methods that are built on it."""
