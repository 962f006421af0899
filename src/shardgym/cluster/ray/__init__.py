"""The `Cluster` protocol on real Ray, and all else that calls a connected Ray."""
