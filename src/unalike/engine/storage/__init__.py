"""The run directory: checkpoints, clients' state, logs and models."""
