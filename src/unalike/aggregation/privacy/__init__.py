"""Differential privacy: what a release costs, its noise, and the record of what was spent."""
