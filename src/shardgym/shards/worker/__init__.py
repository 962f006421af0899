"""A replica's worker process, which runs the backend."""
