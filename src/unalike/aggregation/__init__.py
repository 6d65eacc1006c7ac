"""A reply's way to the mean: clipping, compression, masks, robust rules and noise."""
