"""Arrays in, arrays out: segmentation, motion and filling. Knows no host and no media file."""
