"""Array types, windows, grids and colour."""
