"""An OpenEnv `Environment` as a backend."""
