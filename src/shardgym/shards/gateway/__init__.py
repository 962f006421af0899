"""The model gateway: a loopback proxy in each replica's actor, between its rows and their models."""
