"""The owner's side of the replicas: starting, watching and restarting them."""
