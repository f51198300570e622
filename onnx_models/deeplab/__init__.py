"""The per-shot segmentation network and its file format."""
