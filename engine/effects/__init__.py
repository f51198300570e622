"""Detect the shadow and the reflection of an object, for both nodes."""
