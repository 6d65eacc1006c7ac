"""Models for clients that never took part."""
