"""A federation of real sites."""
