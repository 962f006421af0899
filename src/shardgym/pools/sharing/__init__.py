"""Passing a pool to other actors. Its owner keeps the one queue, and copies reach that through a broker."""
