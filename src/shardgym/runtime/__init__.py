"""What shards and pools share: timing silence, reserving bundles, streaming outcomes, and our own tasks."""
