"""A site in any framework, without PyTorch. `unalike.light` has its public names."""
