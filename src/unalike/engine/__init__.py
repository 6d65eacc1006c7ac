"""Rounds, executors, local training, and the state that they keep."""
