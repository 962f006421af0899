"""CPU pools: their accounting, their placement, and workers with a hard limit for each item."""
