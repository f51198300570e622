"""Accuracy against a known ground truth."""
