"""A site's half of a one-trip masked sum. It needs no PyTorch."""
