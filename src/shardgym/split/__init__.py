"""Writing the shard block for an unsharded recipe."""
