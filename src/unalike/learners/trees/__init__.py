"""Gradient-boosted trees on binned columns: federated, personal, and one client's LightGBM."""
