"""Data that cannot be right: other codes or units, and new rows out of range."""
