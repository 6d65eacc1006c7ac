"""A site's half of a one-trip masked sum. It needs only NumPy and the standard library."""
