"""Packing and port slices, as pure functions."""
