"""The `Cluster` protocol, and Ray behind it. No other package imports Ray."""
