"""Remove: fill the pixels under a matte, from other frames where they are visible."""
