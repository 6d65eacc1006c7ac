"""Smaller replies and messages: low rank, sparse and quantised."""
