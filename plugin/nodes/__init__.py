"""The nodes as every interface uses them. `builder.build_node` is the entry point."""
