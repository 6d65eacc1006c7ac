"""Choosing methods and settings, on validation rows."""
