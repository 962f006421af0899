"""A user's plain class as a backend."""
