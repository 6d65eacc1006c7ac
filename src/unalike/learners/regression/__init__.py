"""Regression with standard errors, by Newton steps on the sums of all clients."""
