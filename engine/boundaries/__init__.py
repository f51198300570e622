"""Find where a shot changes scene or take: cuts, jump cuts and dissolves."""
