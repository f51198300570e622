"""Image sequences and movies: readers that expose them as clips, and writers for results."""
