"""Scripts that Nuke loads. They run in Nuke's Python, so they must not import cleanplate."""
