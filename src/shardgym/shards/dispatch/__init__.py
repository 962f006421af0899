"""Each holder's side of the rows: from `run_rollouts` to a replica, and back."""
