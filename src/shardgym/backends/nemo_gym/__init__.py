"""Unmodified NeMo Gym servers as a backend."""
