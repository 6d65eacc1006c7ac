"""Rounds, executors, and the state that they keep."""
