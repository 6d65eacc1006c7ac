"""Models that no gradient descent trains, and the ways to fit them."""
