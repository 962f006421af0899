"""A replica's actor. It runs no user code, and can kill the worker that does."""
