"""Data that cannot be right: other codes or units, a leak of the target, rows out of range."""
