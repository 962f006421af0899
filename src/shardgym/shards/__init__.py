"""Start-up, supervision and routing of shards."""
