"""A finished model on new rows: their labels, its scores, and what has changed since training."""
