"""Fit, sample and fuse the source frames of one target frame."""
