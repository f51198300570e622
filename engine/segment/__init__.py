"""Segment: from an artist's prompts to a tracked matte for each object."""
