"""Named and generated data sets."""
