"""The rules for a trainer's recipe and run.env, and the readers that they need."""
