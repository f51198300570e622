"""What a node does in any compositing host: read inputs, detect stale solves, and keep locks."""
