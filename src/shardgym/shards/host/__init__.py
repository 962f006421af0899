"""What runs on the node of a replica: its actor, and the worker process that the actor can kill."""
