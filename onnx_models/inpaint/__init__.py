"""Single-image inpainting networks, which guide the search for sources."""
