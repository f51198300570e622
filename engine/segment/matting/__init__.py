"""Convert tracked masks to mattes."""
