"""The coordinator and the sites as Flower apps. `unalike.flower` has the public names."""
