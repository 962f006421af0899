"""The seam to Ray. No other package imports it."""
