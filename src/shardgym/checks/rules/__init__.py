"""Our own checks, a pack in each module."""
