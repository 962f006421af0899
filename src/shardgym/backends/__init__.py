"""What a replica runs. A backend lives in the worker process of the replica, never in its actor."""
