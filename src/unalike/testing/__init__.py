"""The checks that any method must pass: `unalike methods --check`."""
