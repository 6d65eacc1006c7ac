"""The command line: a thin layer on `unalike.api`."""
