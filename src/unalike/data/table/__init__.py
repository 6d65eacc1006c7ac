"""A table of text, and its cells as numbers, dates and words."""
