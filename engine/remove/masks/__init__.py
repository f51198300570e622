"""The stages that turn the input mattes into the effective matte."""
