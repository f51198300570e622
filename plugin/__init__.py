"""Hosts of the engine: the node layer, the command line, Python, OpenFX, files and farms."""
