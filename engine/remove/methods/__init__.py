"""The values of the `method` control, one FillMethod per file."""
