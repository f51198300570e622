"""Convert the prompts on one frame to a mask."""
