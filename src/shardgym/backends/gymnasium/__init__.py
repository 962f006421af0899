"""Gymnasium environments in a replica: stepped by a vector env, or played whole as rows."""
