"""Propagate keyframe masks to every frame of a subshot."""
