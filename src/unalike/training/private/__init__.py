"""DP-SGD: privacy for each record."""
