"""Workers with a hard limit for each item."""
