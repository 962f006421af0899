"""Users' own Ray actors on CPUs: their placement groups, and the books on them."""
